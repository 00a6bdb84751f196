"""The hosts that have joined the first. It admits and loses them, and carries their mail."""

import asyncio
import logging
import secrets
import socket
import time
from dataclasses import replace
from typing import Any, Protocol

from ipc.errors import Refused
from ipc.messages import WorkerSettings
from ipc.version import VERSION
from launcher.devices.inventory import Inventory
from launcher.host.host import FLUSH_S
from launcher.host.links.addresses import join_address, peer_settings, wildcard
from launcher.host.links.admission import check_offer, cluster_digest, likeness, node_name
from launcher.host.links.gate import Gate
from launcher.host.links.remote import RemoteHost
from launcher.planning.plan import OWN_NODE
from launcher.protocol.control import Expel, HostJoined, Record
from launcher.protocol.events import Event
from launcher.protocol.front_ends import ModelTexts, Standing
from launcher.protocol.hosts import (
    BEAT_S,
    REFUSED,
    RETRY,
    STOP,
    Admitted,
    Beat,
    Dismiss,
    HostReport,
    Join,
    Leave,
    Mail,
    Offer,
    Welcome,
)
from launcher.protocol.mail import Address, Envelope
from launcher.protocol.names import CONTROLLER, FIRST_LAUNCHER, LAUNCHER
from launcher.protocol.validation import decode_checked
from launcher.settings.config import Config

log = logging.getLogger(__name__)
_MALFORMED = "it sent a malformed or oversized frame"


class Listener(Protocol):
    def note(self, event: Event) -> None: ...
    def on_join(self, offer: HostJoined, record: Record | None) -> None: ...
    def on_leave(self, node: str) -> None: ...
    def on_loss(self, node: str, cause: str) -> None: ...
    def on_envelope(self, envelope: Envelope) -> None: ...
    def on_message(self, sender: Address, message: object) -> None: ...
    def on_dropped_frame(self) -> None: ...


class Roster:
    def __init__(self, config: Config, inventory: Inventory, listener: Listener) -> None:
        self._config, self._listener = config, listener
        self.own_name = socket.gethostname()
        self._own = HostJoined(OWN_NODE, secrets.token_hex(16), inventory, name=self.own_name)
        self.hosts: dict[str, RemoteHost] = {}  # by node
        self.gate: Gate | None = None
        self._joined: dict[bytes, RemoteHost] = {}  # by connection
        self._welcome: Welcome | None = None  # Hosts are put off until it is set.
        self._content = b""
        self.is_updated = False  # The model of the flags has been replaced, and no update is under way.
        self._beat_wait_s = 0.0

    @property
    def own_address(self) -> str:
        return self._own.peers.host if self._own.peers else ""

    @property
    def offers(self) -> list[HostJoined]:
        return [self._own, *(host.offer for host in self.hosts.values())]

    @property
    def serving_hosts(self) -> int:
        """Those that have front ends, and stay."""
        return sum(1 for host in self.hosts.values() if host.serves_clients and not host.is_leaving)

    def is_drained(self, *, only_leavers: bool) -> bool:
        """A host that is leaving would not see a new first launcher, so its requests must end under this one."""
        return all(host.is_drained for host in self.hosts.values() if host.is_leaving or not only_leavers)

    def listen(self, address: str, token: str) -> Gate:
        config = self._config
        gate = self.gate = Gate(address, token, self._receive)
        protocol, port = config.cache_transfer_protocol, config.cache_transfer_port
        peers = peer_settings(protocol, gate.ip, config.advertise_address, port, gate.secret)
        self._own = replace(self._own, peers=peers)
        log.info("hosts can join at %s", join_address(gate.ip, gate.port))
        return gate

    def open(self, config: Config, settings: WorkerSettings, texts: ModelTexts, content: bytes) -> None:
        """Call it again when another model is served. The cluster stays the same, and so does its digest."""
        if self.gate:
            cluster = self._welcome.cluster if self._welcome else cluster_digest(config, settings, texts, content)
            flags = config.model_dump(exclude={"api_key"})
            alike = likeness(config, settings, texts, content)
            self._welcome, self._content = Welcome(self._own.launcher, cluster, flags, settings, texts, alike), content

    def tick(self, elapsed_s: float, record: Record | None) -> None:
        self._beat_wait_s -= elapsed_s
        if self._beat_wait_s <= 0:
            self._beat_wait_s = BEAT_S
            for host in self.hosts.values():
                host.tell(Beat(self._welcome.likeness if self._welcome and self.is_updated else b""))
                host.share_record(record)
        for host in list(self.hosts.values()):
            host.silent_s += elapsed_s
            if host.is_vacated and host.is_drained:
                self._dismiss(host, Dismiss(STOP, "its requests have moved away"), "left with its host")
            elif not host.is_connected:
                self._lose(host, "its connection closed")
            elif host.silent_s > self._config.host_timeout:
                self._lose(host, f"it was silent for --host-timeout ({self._config.host_timeout:g} s)")

    def deliver(self, envelope: Envelope, record: Record | None) -> None:
        if host := self.hosts.get(envelope.node):
            if envelope.receiver == LAUNCHER:  # No host runs a process that its own copy does not name.
                host.share_record(record)
            host.outbox.post(envelope)

    def publish(self, standing: Standing) -> None:
        for host in self.hosts.values():
            host.share_standing(standing)

    def note_vacated(self, node: str) -> None:
        if host := self.hosts.get(node):
            host.is_vacated = True

    def expel(self, expulsion: Expel) -> None:
        if expulsion.is_malformed:
            self._listener.on_dropped_frame()
        if host := self.hosts.get(expulsion.node):
            self._lose(host, expulsion.cause)

    async def close(self, dismissal: Dismiss) -> None:
        """Each host gets the time to act on it and hang up."""
        self._welcome, deadline = None, time.monotonic() + FLUSH_S
        while any(host.is_connected for host in self.hosts.values()) and time.monotonic() < deadline:
            for host in self.hosts.values():
                host.tell(dismissal)
            await asyncio.sleep(0.05)
        if self.gate:
            self.gate.close()

    # From the gate

    def _receive(self, connection: bytes, message: Any) -> None:
        assert self.gate
        if message is None:
            self._listener.on_dropped_frame()
        if host := self._joined.get(connection):
            self._hear(host, message)
        elif message:
            try:
                self._greet(self.gate, connection, message)
            except Refused as error:
                self._listener.note(Event("refused", "cluster", f"a host was refused. {error}", logging.WARNING))
                self.gate.send(connection, Dismiss(REFUSED, str(error)))

    def _greet(self, gate: Gate, connection: bytes, message: object) -> None:
        if isinstance(message, Join) and message.version != VERSION:
            raise Refused(f"It has Paddock {message.version}, and the launcher {VERSION}: install the same on both.")
        if not self._welcome:
            gate.send(connection, Dismiss(RETRY, "the launcher is not taking hosts now"))
        elif isinstance(message, Join):
            gate.send(connection, self._welcome)
        elif isinstance(message, Offer):
            # A returning host was checked at its first join, and the model may have changed since.
            if not message.node:
                check_offer(message, self._config, self._welcome.settings, self._content)
            self._admit(gate, connection, message)
        else:
            gate.send(connection, Dismiss(RETRY, "the launcher has given this host up as lost"))

    def _admit(self, gate: Gate, connection: bytes, offer: Offer) -> None:
        for earlier in [host for host in self.hosts.values() if host.offer.launcher == offer.launcher]:
            self._lose(earlier, "it has joined again")
        # Mooncake's engine must know its own address. Over ZMQ, each host can use the one that works for it.
        if (own := self._own.peers) and own.protocol == "mooncake" and own.host == wildcard(own.host):
            self._own = replace(self._own, peers=replace(own, host=offer.first_host_address))
            self._listener.on_join(self._own, None)
        host = RemoteHost(node_name(offer.node or offer.name, {self.own_name, *self.hosts}), offer, gate, connection)
        self.hosts[host.node] = self._joined[connection] = host
        host.tell(Admitted(host.node))
        self._listener.note(Event("joined", host.node, f"host {host.node} has joined from {host.address}"))
        self._listener.on_join(host.offer, offer.record)

    def _hear(self, host: RemoteHost, message: object) -> None:
        host.silent_s = 0.0
        match message:
            case Mail():
                self._sort(host, message.envelopes)
            case HostReport():
                host.report = message
            case Leave() if not host.is_leaving:
                host.is_leaving = True
                self._listener.on_leave(host.node)
            case None:  # What the frame should have said cannot be known.
                self._lose(host, _MALFORMED)

    def _sort(self, host: RemoteHost, envelopes: list[Envelope]) -> None:
        for envelope in envelopes:
            try:
                if envelope.sender in (FIRST_LAUNCHER, CONTROLLER):
                    raise ValueError("only the first host has these")
                message = None if envelope.receiver == CONTROLLER else decode_checked(envelope.data)
            except ValueError:
                self.expel(Expel(host.node, _MALFORMED, is_malformed=True))
                return
            if message is None:
                self._listener.on_envelope(Envelope(host.node, envelope.sender, CONTROLLER, envelope.data))
            else:
                self._listener.on_message(Address(host.node, envelope.sender), message)

    def _lose(self, host: RemoteHost, cause: str) -> None:
        self._listener.note(Event("lost", host.node, f"host {host.node} is lost: {cause}", logging.ERROR))
        self._dismiss(host, Dismiss(RETRY, cause), f"was lost with its host: {cause}")

    def _dismiss(self, host: RemoteHost, dismissal: Dismiss, cause: str) -> None:
        """Nothing more of this host's session is delivered."""
        del self.hosts[host.node], self._joined[host.connection]
        host.tell(dismissal)
        self._listener.on_loss(host.node, cause)
