"""The socket on which other hosts join. What comes through it is authenticated, and of the right types."""

import socket
from collections.abc import Callable
from typing import Any

import zmq

from ipc.channel import open_socket
from ipc.codec import encode
from ipc.curve import secure_server, stretch, tcp_address
from ipc.errors import Refused
from ipc.pump import Pump
from launcher.host.links.addresses import split_address
from launcher.protocol.hosts import MAX_FRAME_BYTES, MAX_MESSAGE_BYTES, HostReport, Join, Leave, Mail, Offer
from launcher.protocol.validation import decode_checked

_HANDSHAKE_MS = 5000  # ZMQ buffers a stranger's bytes for this long.
_FROM_HOSTS = (Join, Offer, Mail, HostReport, Leave)


class Gate:
    """Peers are known by their connection. A malformed frame is delivered as None."""

    def __init__(self, listen: str, token: str, deliver: Callable[[bytes, Any], None]) -> None:
        self._deliver = deliver
        self.secret = stretch(token)
        self._socket = open_socket(zmq.ROUTER)
        self._socket.router_mandatory, self._socket.handshake_ivl = True, _HANDSHAKE_MS
        # ZMQ closes the connection of a frame past this size without a word. Smaller excesses can be counted.
        self._socket.maxmsgsize = 2 * MAX_FRAME_BYTES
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

    def send(self, connection: bytes, message: object) -> bool:
        """Returns whether the connection is open. The queue of a host that is cut off grows only until it is lost."""
        self._pump.read_soon()
        try:
            self._socket.send_multipart([connection, encode(message)], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def close(self) -> None:
        self._pump.close()

    def _receive(self, parts: list[bytes]) -> None:
        try:
            message = _parse(parts[1:])
        except ValueError:
            message = None
        self._deliver(parts[0], message)


def _parse(frames: list[bytes]) -> Any:
    sizes = list(map(len, frames))
    if max(sizes) > MAX_FRAME_BYTES or sum(sizes) > MAX_MESSAGE_BYTES:
        raise ValueError("too large")
    if not isinstance(message := decode_checked(b"".join(frames)), _FROM_HOSTS):
        raise ValueError("not a host's message")
    return message
