"""ZMQ channels: a `Hub` that many processes call, and a `Line` from one of them.

Sending never blocks, and drops a message only if its receiver has died. There is no high-water mark, because the
protocol bounds what is in flight: all traffic concerns a bounded number of leases, and a peer that stops reading is
killed as hung.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import zmq

from ipc.codec import decode, encode

# As plain numbers: arithmetic on pyzmq's enums would take longer than the calls.
_EVENTS, _POLLIN, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT | zmq.SNDMORE)
_LINGER_MS = 500


def open_socket(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger = socket.sndhwm = socket.rcvhwm = 0
    return socket


def frames(socket: zmq.Socket[bytes]) -> Iterator[list[bytes]]:
    while int(socket.getsockopt(_EVENTS)) & _POLLIN:
        yield socket.recv_multipart()


class Hub:
    """Peers are known by their incarnation, a number that the launcher gives to one process only."""

    def __init__(self) -> None:
        # An abstract socket has no path to be too long, to collide or to be left behind; the filter makes it private.
        self.address = f"ipc://@paddock-{secrets.token_hex(12)}"
        self.socket = open_socket(zmq.ROUTER)
        self.socket.router_mandatory = True
        self.socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        self.socket.bind(self.address)

    def send(self, incarnation: int, message: object) -> None:
        self.send_encoded(incarnation, encode(message))

    def send_encoded(self, incarnation: int, data: bytes) -> None:
        try:
            self.socket.send(b"%d" % incarnation, _MORE)
            self.socket.send(data, zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:  # The peer has died, and the launcher will act on that.
                raise

    def receive(self) -> Iterator[tuple[int, Any]]:
        """Yield what has arrived, without waiting."""
        for identity, data in frames(self.socket):
            yield int(identity), decode(data)


class Line:
    def __init__(self, address: str, incarnation: int) -> None:
        self.socket = open_socket(zmq.DEALER)
        self.socket.identity = b"%d" % incarnation
        self.socket.reconnect_ivl = -1  # A hub that has gone never comes back, and its address must get nothing more.
        self.socket.connect(address)

    def send(self, message: object) -> None:
        with suppress(zmq.Again):  # The hub has died, and this process is about to be killed.
            self.socket.send(encode(message), zmq.DONTWAIT)

    def close(self) -> None:
        """Gives what was sent a moment to leave."""
        self.socket.close(_LINGER_MS)
        self.socket.context.term()

    def receive(self) -> Iterator[Any]:
        """Yield what has arrived, without waiting."""
        for (data,) in frames(self.socket):
            yield decode(data)
