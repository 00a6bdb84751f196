"""A joined host's connection to the first launcher, for one session."""

import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from ipc.channel import open_socket
from ipc.codec import decode, encode
from ipc.curve import secure_client, tcp_address
from ipc.pump import Pump
from launcher.protocol.hosts import MAX_FRAME_BYTES, MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)
CONNECT_S = 3.0
_ZMQ_GREETING = b"\xff"


def find_route(host: str, port: int) -> tuple[str, str]:
    """Look the name up anew. Returns this host's address and the launcher's, on a route that works."""
    with socket.create_connection((host, port), CONNECT_S) as probe:
        if probe.recv(1) != _ZMQ_GREETING:  # A port forwarder accepts even while nothing is behind it.
            raise ConnectionError("what answers there is not a launcher's --listen port")
        return probe.getsockname()[0], probe.getpeername()[0]


class Uplink:
    def __init__(self, ip: str, port: int, secret: bytes, deliver: Callable[[Any], None]) -> None:
        self._deliver = deliver
        self.has_connected = False
        self.has_shaken_hands = False
        self.is_broken = False
        self.silent_s = 0.0  # The owner adds to it.
        self._socket = open_socket(zmq.DEALER)
        self._socket.ipv6 = ":" in ip
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES
        self._socket.reconnect_ivl = -1
        secure_client(self._socket, secret)
        self._monitor = Pump(self._socket.get_monitor_socket(), self._note_event)
        self._socket.connect(tcp_address(ip, port))
        self._pump = Pump(self._socket, self._receive)

    def send(self, message: object) -> None:
        if not self._socket.closed:
            data = encode(message)
            frames = [data[start : start + MAX_FRAME_BYTES] for start in range(0, len(data), MAX_FRAME_BYTES)]
            with suppress(zmq.Again):  # The connection has broken, and the monitor says so.
                self._socket.send_multipart(frames, zmq.DONTWAIT)
            self._pump.read_soon()

    def close(self) -> None:
        self._socket.monitor(None, 0)
        self._monitor.close()
        self._pump.close()

    def _receive(self, parts: list[bytes]) -> None:
        self.silent_s = 0.0
        try:
            message = decode(parts[0])
        except ValueError as error:
            log.error("the launcher sent a malformed frame: %s", error)
            self.is_broken = True
        else:
            self._deliver(message)

    def _note_event(self, parts: list[bytes]) -> None:
        event = parse_monitor_message(parts)["event"]
        self.has_connected |= event == zmq.EVENT_CONNECTED
        self.has_shaken_hands |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        self.is_broken |= event in (zmq.EVENT_DISCONNECTED, zmq.EVENT_CLOSED)
