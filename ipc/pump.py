"""Reads a ZMQ socket on the event loop."""

import asyncio
from collections.abc import Callable
from itertools import islice

import zmq

from ipc.channel import frames

_MESSAGES_PER_TURN = 256  # Then the loop's other work gets its turn.


class Pump:
    def __init__(self, socket: zmq.Socket[bytes], deliver: Callable[[list[bytes]], None]) -> None:
        self._socket, self._deliver = socket, deliver
        self._loop = asyncio.get_running_loop()
        self._is_due = False
        self._loop.add_reader(socket.fileno(), self.read)
        self.read_soon()

    def read_soon(self) -> None:
        """Call it after each send: ZMQ signals its descriptor on edges only, and a send can swallow one."""
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self.read)

    def read(self) -> None:
        self._is_due = False
        if self._socket.closed:
            return
        for count, parts in enumerate(islice(frames(self._socket), _MESSAGES_PER_TURN), 1):
            if count == _MESSAGES_PER_TURN:
                self.read_soon()
            self._deliver(parts)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
