"""Sends an answer as server-sent events, to a client that may be slow."""

import asyncio
from collections.abc import Iterator

from starlette.types import Scope, Send

from launcher.frontend.http.answering import Answering
from launcher.frontend.http.request_id import end_with_error, reply_of
from launcher.frontend.http.writes import ChunkWriter, gather_writes, send_each

KEEP_ALIVE_INTERVAL_S = 2.0  # a stream is never silent for twice this long
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MOST_DIRECT_DELTAS = 32  # A longer backlog is sent a little at a time.


class Stream:
    """While the client keeps up, `_flush` writes deltas straight to its socket. Otherwise `run` sends them.

    Waking the request's task and passing through the middleware would double the cost of a token. For the same reason,
    one timer for the whole stream sends its keep-alives.
    """

    def __init__(self, answer: Answering, scope: Scope, send: Send) -> None:
        self._answer, self._scope, self._send = answer, scope, send
        self._writer: ChunkWriter = scope["state"]["chunk_writer"]
        self._loop = asyncio.get_running_loop()
        self._has_opened = False  # The opening waits for the first token, since clients time the first chunk.
        self._is_idle = self._is_flush_due = False
        self._wrote_since_tick = self._is_keep_alive_due = False
        self._timer = self._loop.call_later(KEEP_ALIVE_INTERVAL_S, self._tick)

    async def run(self) -> None:
        answer = self._answer
        try:
            await self._send({"type": "http.response.start", "status": 200, "headers": [*STREAM_HEADERS]})
            while answer.generation.deltas or not answer.generation.ended:
                if answer.generation.deltas or self._is_keep_alive_due:
                    await send_each(self._send, gather_writes(self._next_events()))
                else:
                    await self._wait()
            await self._send({"type": "http.response.body", "body": self._last_events().encode()})
        finally:
            self._timer.cancel()

    async def _wait(self) -> None:
        generation = self._answer.generation
        if self._has_opened:
            self._is_idle, generation.on_delta = True, self._flush_soon
        try:
            await self._answer.next_change()
        finally:
            self._is_idle, generation.on_delta = False, generation.changed.set

    def _flush_soon(self) -> None:
        """Tokens from one turn of the event loop share a write. So a front end that falls behind has less to do."""
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due, generation = False, self._answer.generation
        if self._is_idle and 0 < len(generation.deltas) <= _MOST_DIRECT_DELTAS and self._writer.has_room:
            self._writer.write("".join(self._next_events()).encode())
        else:
            generation.changed.set()

    def _tick(self) -> None:
        if not self._wrote_since_tick:
            self._is_keep_alive_due = True
            self._answer.generation.changed.set()
        self._wrote_since_tick = False
        self._timer = self._loop.call_later(KEEP_ALIVE_INTERVAL_S, self._tick)

    def _next_events(self) -> Iterator[str]:
        generation, formatter = self._answer.generation, self._answer.formatter
        if self._is_keep_alive_due:
            self._is_keep_alive_due = False
            yield formatter.keep_alive()
        while generation.deltas:
            self._wrote_since_tick = True
            if not self._has_opened:
                self._has_opened = True
                yield formatter.opening(generation.usage())
            yield from formatter.events(delta := generation.deltas.popleft())
            generation.sent(delta)

    def _last_events(self) -> str:
        generation, formatter = self._answer.generation, self._answer.formatter
        if not generation.error:
            return formatter.ending(generation.usage())
        # The metrics count this error, and not the 200 that began the stream.
        end_with_error(reply_of(self._scope), generation.error)
        return formatter.failure(generation.error)
