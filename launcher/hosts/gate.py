"""The socket on which other hosts join, and their sessions."""

import asyncio
import logging
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import zmq

from ipc.channel import open_socket
from ipc.codec import decode, encode
from ipc.curve import secure_server, stretch, tcp_address
from ipc.errors import Refused
from ipc.version import VERSION
from launcher.hosts import messages
from launcher.hosts.addresses import split_address
from launcher.hosts.messages import Beat, Dismiss, Join, Leave, Offer, Printed, Relayed, Status, Welcome
from launcher.hosts.remote import RemoteHost
from launcher.monitor.events import note
from launcher.supervision.pump import Pump
from launcher.supervision.units import Death

_SESSION_MESSAGES = (Relayed, Status, Death, Printed, Leave)


class Porter(Protocol):
    """Decides who may join, and hears of them."""

    def admit(self, offer: Offer, tell: Callable[[object], None]) -> RemoteHost:
        """Raises `Refused`."""

    def hear(self, host: RemoteHost, message: Relayed | Death | Printed) -> None: ...
    def lose(self, host: RemoteHost, cause: str) -> None: ...


class Gate:
    def __init__(self, listen: str, token: str, timeout_s: float, porter: Porter) -> None:
        self._timeout_s, self._porter = timeout_s, porter
        self.secret = stretch(token)
        self.welcome: Welcome | None = None  # Hosts are put off until it is set.
        self.dropped_frames = 0
        self._sessions: dict[bytes, RemoteHost] = {}
        self._beat_wait_s = 0.0
        self._socket = open_socket(zmq.ROUTER)
        self._socket.router_mandatory = True
        # ZMQ closes the connection of a frame past this size without a word. Smaller excesses can be counted.
        self._socket.maxmsgsize = 2 * messages.MAX_FRAME_BYTES
        secure_server(self._socket, self.secret)
        host, port = split_address(listen, "--listen")
        try:
            self.ip = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
            self._socket.ipv6 = ":" in self.ip
            self._socket.bind(tcp_address(self.ip, port))
        except (OSError, UnicodeError, zmq.ZMQError) as error:
            raise Refused(f"Cannot listen on {listen} ({error}): choose another --listen.") from None
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._pump = Pump(self._socket, self._receive)

    def tick(self, elapsed_s: float) -> None:
        self._beat_wait_s -= elapsed_s
        if self._beat_wait_s <= 0:
            self._beat_wait_s = messages.BEAT_S
            for identity in self._sessions:
                self._send(identity, Beat())
        for host in list(self._sessions.values()):
            host.silent_s += elapsed_s
            if host.is_unreachable:
                self._porter.lose(host, "its connection closed")
            elif host.silent_s > self._timeout_s:
                self._porter.lose(host, f"it was silent for --host-timeout ({self._timeout_s:g} s)")

    def dismiss(self, host: RemoteHost, then: str, reason: str) -> None:
        """Nothing more of this session is delivered."""
        host.tell(Dismiss(then, reason))
        self._sessions = {identity: each for identity, each in self._sessions.items() if each is not host}

    async def close(self, then: str, reason: str, deadline_s: float) -> None:
        """Dismiss every host, and give each the time to stop its processes and hang up."""
        self.welcome = None
        for _ in range(int(deadline_s / 0.05)):
            for host in self._sessions.values():
                host.tell(Dismiss(then, reason))
            if all(host.is_unreachable for host in self._sessions.values()):
                break
            await asyncio.sleep(0.05)
        self._pump.close()

    def _send(self, identity: bytes, message: object) -> None:
        """The queue of a host that is cut off grows only until it is lost."""
        try:
            self._socket.send_multipart([identity, encode(message)], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            if host := self._sessions.get(identity):
                host.is_unreachable = True
        self._pump.read_soon()

    def _receive(self, parts: list[bytes]) -> None:
        identity, host, message = parts[0], self._sessions.get(parts[0]), _parse(parts[1:])
        if host and isinstance(message, _SESSION_MESSAGES):
            self._hear(host, message)
        elif not host and isinstance(message, Join | Offer):
            self._greet(identity, message)
        elif isinstance(message, _SESSION_MESSAGES):
            self._send(identity, Dismiss(messages.RETRY, "the launcher has given this host up as lost"))
        else:
            self.dropped_frames += 1
            if host:  # What the frame should have said cannot be known.
                self._porter.lose(host, "it sent a malformed or oversized frame")

    def _hear(self, host: RemoteHost, message: Relayed | Status | Death | Printed | Leave) -> None:
        host.silent_s = 0.0
        if isinstance(message, Status):
            host.status = message
        elif isinstance(message, Leave):
            host.is_leaving = True
        else:
            self._porter.hear(host, message)

    def _greet(self, identity: bytes, message: Join | Offer) -> None:
        tell = partial(self._send, identity)
        try:
            if isinstance(message, Join) and message.version != VERSION:
                raise Refused(
                    f"It has Paddock {message.version}, and the launcher {VERSION}: install the same on both."
                )
            if not self.welcome:
                tell(Dismiss(messages.RETRY, "the launcher is not taking hosts yet"))
            elif isinstance(message, Join):
                tell(self.welcome)
            else:
                self._sessions[identity] = self._porter.admit(message, tell)
        except Refused as error:
            note("refused", "cluster", f"a host was refused. {error}", logging.WARNING)
            tell(Dismiss(messages.REFUSED, str(error)))


def _parse(parts: list[bytes]) -> Any:
    if len(parts) != 1 or len(parts[0]) > messages.MAX_FRAME_BYTES:
        return None
    try:
        return decode(parts[0])
    except ValueError:
        return None
