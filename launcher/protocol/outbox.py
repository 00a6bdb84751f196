"""Sends together the envelopes that one turn of an event loop has made."""

import asyncio
from collections.abc import Callable

from launcher.protocol.mail import Envelope

_FULL_BYTES = 4 << 20


class Outbox:
    def __init__(self, send: Callable[[list[Envelope]], None]) -> None:
        self._send, self._loop = send, asyncio.get_running_loop()
        self._waiting: list[Envelope] = []
        self._bytes = 0

    def post(self, envelope: Envelope) -> None:
        if not self._waiting:
            self._loop.call_soon(self.flush)
        self._waiting.append(envelope)
        self._bytes += len(envelope.data)
        if self._bytes >= _FULL_BYTES:
            self.flush()

    def discard(self) -> None:
        self._waiting, self._bytes = [], 0

    def flush(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        if waiting:
            self._send(waiting)
