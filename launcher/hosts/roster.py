"""All the cluster's hosts, as one: it carries each call about a process to the host that has it."""

import logging
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from ipc.messages import PeerSettings, WorkerSettings
from launcher.config import Config
from launcher.devices.inventory import Inventory
from launcher.hosts.addresses import for_role, join_address, peer_settings, wildcard
from launcher.hosts.admission import check_offer, node_name
from launcher.hosts.gate import Gate
from launcher.hosts.messages import RETRY, STOP, Offer, Printed, Relayed, Welcome
from launcher.hosts.remote import RemoteHost
from launcher.machine import free_memory
from launcher.monitor.events import note
from launcher.names import worker_name
from launcher.plan import OWN_NODE, ReplicaPlan
from launcher.supervision.host import FLUSH_S, Host
from launcher.supervision.units import Death

log = logging.getLogger(__name__)


class Events(Protocol):
    def on_message(self, name: str, message: Any) -> None: ...
    def on_death(self, death: Death) -> None: ...
    def on_join(self, host: RemoteHost) -> None: ...
    def on_loss(self, node: str, cause: str) -> None: ...


class OwnHost(Host):
    name = socket.gethostname()
    address = ""
    peer_settings: PeerSettings | None = None

    def free_bytes(self) -> int:
        return free_memory()

    def peers(self, role: str) -> PeerSettings | None:
        return self.peer_settings and for_role(self.peer_settings, role)


class Hosts:
    def __init__(self, config: Config, inventory: Inventory, events: Events) -> None:
        self._config, self._events = config, events
        self.own = OwnHost(config, inventory, self)
        self.by_node: dict[str, OwnHost | RemoteHost] = {OWN_NODE: self.own}
        self.gate: Gate | None = None
        self._host_of: dict[str, OwnHost | RemoteHost] = {}  # by process name
        self._content = b""

    @property
    def remote(self) -> list[RemoteHost]:
        return [host for host in self.by_node.values() if isinstance(host, RemoteHost)]

    @property
    def dropped_frames(self) -> int:
        return self.gate.dropped_frames if self.gate else 0

    def listen(self, address: str, token: str) -> Gate:
        config = self._config
        gate = self.gate = Gate(address, token, config.host_timeout, self)
        protocol, port = config.cache_transfer_protocol, config.cache_transfer_port
        self.own.peer_settings = peer_settings(protocol, gate.ip, config.advertise_address, port, gate.secret)
        self.own.address = self.own.peer_settings.host
        log.info("hosts can join at %s", join_address(gate.ip, gate.port))
        return gate

    def start(self, config: Config, settings: WorkerSettings, content: bytes) -> None:
        self.own.settings, self._content = settings, content
        if self.gate:
            self.gate.welcome = Welcome(config.model_dump(exclude={"api_key"}), settings)

    def tick(self, elapsed_s: float) -> None:
        self.own.tick(elapsed_s)
        if self.gate:
            self.gate.tick(elapsed_s)

    def dismiss(self, host: RemoteHost, then: str, reason: str) -> None:
        assert self.gate
        self.gate.dismiss(host, then, reason)
        del self.by_node[host.node]
        self._host_of = {name: each for name, each in self._host_of.items() if each is not host}

    async def close(self, failure: str | None) -> None:
        if self.gate:
            await self.gate.close(RETRY if failure else STOP, failure or "the cluster has stopped", FLUSH_S)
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

    # From this host

    def on_message(self, name: str, message: Any) -> None:
        self._events.on_message(name, message)

    def on_death(self, death: Death) -> None:
        self._events.on_death(death)

    def on_line(self, name: str, text: str) -> None:
        log.info("%s", text, extra={"source": name})

    # From the gate

    def admit(self, offer: Offer, tell: Callable[[object], None]) -> RemoteHost:
        assert self.own.settings and self.own.peer_settings
        check_offer(offer, self._config, self.own.settings.config, self._content)
        for earlier in self.remote:
            if earlier.offer.agent == offer.agent:
                self.lose(earlier, "it has stopped its workers and joined again")
        if self.own.address == wildcard(self.own.address):
            self.own.address = offer.launcher_address
            if self._config.cache_transfer_protocol == "mooncake":  # Its engine must know its own address.
                self.own.peer_settings = replace(self.own.peer_settings, host=offer.launcher_address)
        host = RemoteHost(node_name(offer.name, {self.own.name, *self.by_node}), offer, tell)
        self.by_node[host.node] = host
        note("joined", host.node, f"host {host.node} has joined from {host.address}")
        self._events.on_join(host)
        return host

    def hear(self, host: RemoteHost, message: Relayed | Death | Printed) -> None:
        match message:
            case Printed(name, text):
                self.on_line(name if self._host_of.get(name) is host else f"{name}@{host.node}", text)
            case Relayed() if self._host_of.get(message.name) is host:
                self.on_message(message.name, message.message)
            case Death() if self._host_of.get(message.name) is host:
                self.on_death(message)

    def lose(self, host: RemoteHost, cause: str) -> None:
        note("lost", host.node, f"host {host.node} is lost: {cause}", logging.ERROR)
        self.dismiss(host, RETRY, cause)
        self._events.on_loss(host.node, f"was lost with its host: {cause}")
