"""Sending answers and errors to a client that may be slow, or gone."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import chain

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from launcher.frontend.deadlines import move_on_after
from launcher.frontend.dialects.exchange import StreamedRefusal, to_json
from launcher.frontend.dialects.paths import error_body
from launcher.frontend.errors import ApiError
from launcher.frontend.fields import Json
from launcher.frontend.generation import Generation
from launcher.frontend.http.answering import Answering
from launcher.frontend.http.preparation import BODY_DEADLINE_S, body_was_read, client_left, wait_until_gone
from launcher.frontend.http.request_id import end_with_error, reply_of
from launcher.frontend.reply.choice import Delta

KEEP_ALIVE_INTERVAL_S = 2.0  # a stream is never silent for twice this long
_WRITE_BYTES = 32 << 10  # A long reply or a backlog is sent a little at a time, between other clients' turns.
_MEASURED_BYTES = 1 << 20  # A longer reply is sent as it is written, and so has no Content-Length.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    500: {"x-should-retry": "false"},  # or OpenAI's clients would send a request that crashed a worker twice more
}


def json_response(body: Json) -> Response:
    return Response(to_json(body), media_type="application/json")


class ErrorResponse(Response):
    """In the dialect of the path that was asked for."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(None, error.status, _ERROR_HEADERS.get(error.status), "application/json")
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        end_with_error(reply_of(scope), self._error)
        if isinstance(self._error, StreamedRefusal):
            status, headers, body = 200, _STREAM_HEADERS, self._error.events
        else:
            body = to_json(error_body(scope["path"], self._error))
            self.headers["content-length"] = str(len(body))
            status, headers = self.status_code, self.raw_headers
        await send({"type": "http.response.start", "status": status, "headers": [*headers]})
        await send({"type": "http.response.body", "body": body.encode(), "more_body": True})
        if not body_was_read(scope):
            # Closing on a client that is still sending would reset the connection, and lose it the error.
            with move_on_after(BODY_DEADLINE_S):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


class AnswerResponse(Response):
    """Sends a generation. However that ends, its jobs end too."""

    def __init__(self, answer: Answering, open_answers: set[Answering]) -> None:
        super().__init__()
        self._answer, self._open_answers = answer, open_answers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open_answers.add(answer := self._answer)
        sending = anyio.CancelScope()
        watcher = asyncio.create_task(_cancel_once_gone(receive, sending))
        try:
            with sending:
                while not (answer.generation.is_accepted or answer.generation.ended):  # A refusal has its own status.
                    await answer.next_change()
                await _outlast_waiting_time(answer)
                if answer.generation.spec.stream and answer.generation.is_accepted:
                    await _Stream(answer).send_to(scope, send)
                else:
                    await self._send_whole(scope, receive, send)
        finally:
            watcher.cancel()
            answer.close(client_left())
            self._open_answers.remove(answer)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while not self._answer.generation.ended:
            await self._answer.next_change()
        generation = self._answer.generation
        if generation.error:
            await ErrorResponse(generation.error)(scope, receive, send)
            return
        writes = _writes(self._answer.formatter.whole(_in_order(generation), generation.usage()))
        start, headers = bytearray(), [(b"content-type", b"application/json")]
        for data in writes:
            start += data
            if len(start) > _MEASURED_BYTES:
                break
            await asyncio.sleep(0)
        else:
            headers.append((b"content-length", b"%d" % len(start)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_each(send, chain([bytes(start)], writes))
        await send({"type": "http.response.body"})


async def _outlast_waiting_time(answer: Answering) -> None:
    """Under --max-waiting-time, a stream's status waits until it can no longer be a 429."""
    if answer.generation.may_wait_s is not None:
        with move_on_after(answer.generation.may_wait_s + KEEP_ALIVE_INTERVAL_S):
            while not (answer.generation.deltas or answer.generation.ended):
                await answer.next_change()


async def _cancel_once_gone(receive: Receive, sending: anyio.CancelScope) -> None:
    await wait_until_gone(receive)
    sending.cancel()


def _in_order(generation: Generation) -> Iterator[Delta]:
    """Each choice is freed once it is written. Freeing them all at the end would hold up the streams."""
    deltas = sorted(generation.deltas, key=lambda each: each.index, reverse=True)
    generation.deltas.clear()
    while deltas:
        yield (delta := deltas.pop())
        generation.sent(delta)


def _writes(fragments: Iterable[str]) -> Iterator[bytes]:
    text = ""
    for fragment in fragments:
        text += fragment
        if len(text) >= _WRITE_BYTES:
            yield text.encode()
            text = ""
    if text:
        yield text.encode()


async def _send_each(send: Send, writes: Iterable[bytes]) -> None:
    for data in writes:
        await send({"type": "http.response.body", "body": data, "more_body": True})
        if len(data) >= _WRITE_BYTES:
            await asyncio.sleep(0)


class _Stream:
    """Server-sent events. One timer for the whole stream keeps it alive, so a token costs none."""

    def __init__(self, answer: Answering) -> None:
        self._answer = answer
        self._has_opened = False  # The opening waits for the first token, since clients time the first chunk.
        self._wrote_since_tick = False
        self._keep_alive_due = False
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_INTERVAL_S, self._tick)

    async def send_to(self, scope: Scope, send: Send) -> None:
        answer = self._answer
        try:
            await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
            while answer.generation.deltas or not answer.generation.ended:
                if answer.generation.deltas or self._keep_alive_due:
                    await _send_each(send, _writes(self._next_events()))
                else:
                    await answer.next_change()
            if answer.generation.error:  # It counts by its error, and not by the 200 that began it.
                end_with_error(reply_of(scope), answer.generation.error)
            await send({"type": "http.response.body", "body": self._last_events().encode()})
        finally:
            self._timer.cancel()

    def _tick(self) -> None:
        if not self._wrote_since_tick:
            self._keep_alive_due = True
            self._answer.generation.changed.set()
        self._wrote_since_tick = False
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_INTERVAL_S, self._tick)

    def _next_events(self) -> Iterator[str]:
        if self._keep_alive_due:
            self._keep_alive_due = False
            yield self._answer.formatter.keep_alive()
        while self._answer.generation.deltas:
            self._wrote_since_tick = True
            if not self._has_opened:
                self._has_opened = True
                yield self._answer.formatter.opening(self._answer.generation.usage())
            yield from self._answer.formatter.events(delta := self._answer.generation.deltas.popleft())
            self._answer.generation.sent(delta)

    def _last_events(self) -> str:
        error = self._answer.generation.error
        return (
            self._answer.formatter.failure(error)
            if error
            else self._answer.formatter.ending(self._answer.generation.usage())
        )
