"""Ties the first launcher to the hosts that Ray places. Ray itself is imported only when it is asked for."""

import asyncio
import logging
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

import anyio

from ipc.errors import Refused
from launcher.host.first import FirstLauncher
from launcher.host.links.addresses import join_address, wildcard
from launcher.protocol.events import Event
from launcher.settings.config import Config

if TYPE_CHECKING:
    from launcher.host.ray_hosts import RayHosts

log = logging.getLogger(__name__)
_HEARTBEAT_S = 0.5
_REMOVAL_S = 15.0


class RayLead:
    def __init__(self, config: Config, launcher: FirstLauncher) -> None:
        self._config, self._launcher = config, launcher
        self._hosts: RayHosts | None = None
        self._heartbeats: asyncio.Task[None] | None = None

    async def start(self, cluster: bytes, token: str | None) -> None:
        """`cluster` is the digest of the model and the flags. Without a token, the actors' is used, or a new one."""
        if not find_spec("ray"):
            raise Refused("--ray-address needs Ray: install Paddock with its `ray` extra.")
        config, roster = self._config, self._launcher.roster
        ray_hosts = await asyncio.to_thread(import_module, "launcher.host.ray_hosts")
        hosts = self._hosts = await asyncio.to_thread(ray_hosts.RayHosts, config, cluster)
        charter = await asyncio.to_thread(hosts.acquire, token)
        gate = roster.gate or roster.listen(config.listen or join_address(hosts.own_ip, 0), charter.token)
        self._launcher.assembly.hosts_awaited = 1 + len(charter.words)
        reached_at = config.advertise_address or (hosts.own_ip if gate.ip == wildcard(gate.ip) else gate.ip)
        self._heartbeats = asyncio.create_task(self._lead(hosts, join_address(reached_at, gate.port)))
        self._heartbeats.add_done_callback(self._on_end)

    def stop(self) -> None:
        """No agent is started from now on."""
        if self._heartbeats:
            self._heartbeats.cancel()

    async def remove(self) -> None:
        if self._hosts:
            with anyio.move_on_after(_REMOVAL_S):
                return await asyncio.to_thread(self._hosts.remove)
            log.warning("Ray has not answered, so its hosts will end by themselves after --startup-timeout")

    def _on_end(self, heartbeats: "asyncio.Task[None]") -> None:
        """Without heartbeats the actors would end under a running cluster."""
        if not heartbeats.cancelled():
            self._launcher.fail(f"Ray has lost this cluster's hosts: {heartbeats.exception()}")

    async def _lead(self, hosts: "RayHosts", address: str) -> None:
        launcher, told = self._launcher, set()
        while True:
            for reply in await asyncio.to_thread(hosts.heartbeat, address):
                if reply.is_replaced:
                    launcher.fail("Another `paddock serve` has taken over this one's hosts on Ray.")
                elif reply.refusal is not None and reply.refusal not in told:
                    told.add(reply.refusal)
                    cause = f"An agent on Ray has ended. {reply.refusal}"
                    launcher.note(Event("refused", "cluster", cause, logging.ERROR))
                    if not launcher.has_served:
                        launcher.fail(cause)
            await asyncio.sleep(_HEARTBEAT_S)
