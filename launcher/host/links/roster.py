"""The cluster's hosts. It admits and loses them, and carries each call about a process to the host that has it."""

import asyncio
import logging
import time
from typing import Any, Protocol

from ipc.errors import Refused
from ipc.messages import WorkerSettings
from ipc.version import VERSION
from launcher.control.supervision.units import Death
from launcher.devices.inventory import Inventory
from launcher.host.host import FLUSH_S, Listener
from launcher.host.links.addresses import join_address, peer_settings
from launcher.host.links.admission import check_offer, node_name
from launcher.host.links.gate import Gate
from launcher.host.links.own import OwnHost
from launcher.host.links.remote import RemoteHost
from launcher.planning.plan import OWN_NODE, HostSpec, ReplicaPlan
from launcher.protocol.events import note
from launcher.protocol.hosts import (
    BEAT_S,
    REFUSED,
    RETRY,
    STOP,
    Beat,
    Dismiss,
    Join,
    Leave,
    Offer,
    Printed,
    Relayed,
    Status,
    Welcome,
)
from launcher.protocol.names import worker_name
from launcher.settings.config import Config

log = logging.getLogger(__name__)


class Events(Listener, Protocol):
    def on_join(self, node: str, site: HostSpec, workers: int) -> None: ...
    def on_leave(self, node: str) -> None: ...
    def on_loss(self, node: str, cause: str) -> None: ...


class Hosts:
    def __init__(self, config: Config, inventory: Inventory, events: Events) -> None:
        self._config, self._events = config, events
        self.own = OwnHost(config, inventory, events)
        self.by_node: dict[str, OwnHost | RemoteHost] = {OWN_NODE: self.own}
        self.gate: Gate | None = None
        self._host_of: dict[str, OwnHost | RemoteHost] = {}  # by process name
        self._joined: dict[bytes, RemoteHost] = {}  # by connection
        self._welcome: Welcome | None = None  # Hosts are put off until it is set.
        self._content = b""
        self._beat_wait_s = 0.0

    @property
    def dropped_frames(self) -> int:
        return self.gate.dropped_frames if self.gate else 0

    def listen(self, address: str, token: str) -> Gate:
        config = self._config
        gate = self.gate = Gate(address, token, self._receive)
        protocol, port = config.cache_transfer_protocol, config.cache_transfer_port
        self.own.peer_settings = peer_settings(protocol, gate.ip, config.advertise_address, port, gate.secret)
        log.info("hosts can join at %s", join_address(gate.ip, gate.port))
        return gate

    def start(self, config: Config, settings: WorkerSettings, content: bytes) -> None:
        self.own.settings, self._content = settings, content
        self._welcome = Welcome(config.model_dump(exclude={"api_key"}), settings)

    def tick(self, elapsed_s: float) -> None:
        self.own.tick(elapsed_s)
        self._beat_wait_s -= elapsed_s
        if self._beat_wait_s <= 0:
            self._beat_wait_s = BEAT_S
            for host in self._joined.values():
                host.tell(Beat())
        for host in list(self._joined.values()):
            host.silent_s += elapsed_s
            if not host.is_connected:
                self._lose(host, "its connection closed")
            elif host.silent_s > self._config.host_timeout:
                self._lose(host, f"it was silent for --host-timeout ({self._config.host_timeout:g} s)")

    def dismiss(self, node: str, then: str, reason: str) -> None:
        """Nothing more of this host's session is delivered."""
        host = self.by_node.pop(node)
        assert isinstance(host, RemoteHost)
        self._joined.pop(host.connection).tell(Dismiss(then, reason))
        self._host_of = {name: each for name, each in self._host_of.items() if each is not host}

    async def close(self, failure: str | None) -> None:
        """Each agent gets the time to stop its processes and hang up."""
        self._welcome, deadline = None, time.monotonic() + FLUSH_S
        while any(host.is_connected for host in self._joined.values()) and time.monotonic() < deadline:
            for host in self._joined.values():
                host.tell(Dismiss(RETRY if failure else STOP, failure or "the cluster has stopped"))
            await asyncio.sleep(0.05)
        if self.gate:
            self.gate.close()
        await self.own.close(flush=not failure)

    # For the supervisor and the router

    def start_replica(self, plan: ReplicaPlan) -> None:
        host = self.by_node[plan.node]
        self._host_of |= {worker_name(plan.name, rank): host for rank in range(len(plan.devices))}
        host.start_replica(plan)

    def start_manager(self, name: str, node: str) -> None:
        self._host_of[name] = self.by_node[node]
        self.by_node[node].start_manager(name)

    def send(self, name: str, message: object) -> None:
        if host := self._host_of.get(name):
            host.send(name, message)

    def kill(self, name: str) -> None:
        if host := self._host_of.get(name):
            host.kill(name)

    # From the gate

    def _receive(self, connection: bytes, message: Any) -> None:
        assert self.gate
        if host := self._joined.get(connection):
            self._hear(host, message)
        elif message:
            try:
                self.gate.send(connection, self._greet(self.gate, connection, message))
            except Refused as error:
                note("refused", "cluster", f"a host was refused. {error}", logging.WARNING)
                self.gate.send(connection, Dismiss(REFUSED, str(error)))

    def _greet(self, gate: Gate, connection: bytes, message: object) -> Welcome | Beat | Dismiss:
        if isinstance(message, Join) and message.version != VERSION:
            raise Refused(f"It has Paddock {message.version}, and the launcher {VERSION}: install the same on both.")
        if not self._welcome:
            return Dismiss(RETRY, "the launcher is not taking hosts now")
        if isinstance(message, Join):
            return self._welcome
        if not isinstance(message, Offer):
            return Dismiss(RETRY, "the launcher has given this host up as lost")
        check_offer(message, self._config, self._welcome.settings, self._content)
        for earlier in [host for host in self._joined.values() if host.offer.agent == message.agent]:
            self._lose(earlier, "it has stopped its workers and joined again")
        self.own.was_reached_at(message.launcher_address)
        host = RemoteHost(node_name(message.name, {self.own.name, *self.by_node}), message, gate, connection)
        self.by_node[host.name] = self._joined[connection] = host
        note("joined", host.name, f"host {host.name} has joined from {host.address}")
        self._events.on_join(host.name, HostSpec(message.inventory, message.role), message.workers)
        return Beat()

    def _hear(self, host: RemoteHost, message: object) -> None:
        host.silent_s = 0.0
        match message:
            case Relayed() if self._host_of.get(message.name) is host:
                self._events.on_message(message.name, message.message)
            case Death() if self._host_of.get(message.name) is host:
                self._events.on_death(message)
            case Printed(name, text):
                self._events.on_line(name if self._host_of.get(name) is host else f"{name}@{host.name}", text)
            case Status():
                host.status = message
            case Leave():
                host.state = "leaving"
                self._events.on_leave(host.name)
            case None:  # What the frame should have said cannot be known.
                self._lose(host, "it sent a malformed or oversized frame")

    def _lose(self, host: RemoteHost, cause: str) -> None:
        note("lost", host.name, f"host {host.name} is lost: {cause}", logging.ERROR)
        self.dismiss(host.name, RETRY, cause)
        self._events.on_loss(host.name, f"was lost with its host: {cause}")
