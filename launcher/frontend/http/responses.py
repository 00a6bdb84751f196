"""Sending answers and errors to a client that may be slow, or gone."""

import asyncio
from collections.abc import Iterator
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
from launcher.frontend.http.stream import KEEP_ALIVE_INTERVAL_S, STREAM_HEADERS, Stream
from launcher.frontend.http.writes import gather_writes, send_each
from launcher.frontend.reply.choice import Delta

_MEASURED_BYTES = 1 << 20  # A longer reply is sent as it is written, and so has no Content-Length.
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
            status, headers, body = 200, STREAM_HEADERS, self._error.events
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
                # The status waits for the controller to accept or refuse the jobs.
                while not (answer.generation.is_accepted or answer.generation.ended):
                    await answer.next_change()
                await _outlast_waiting_time(answer)
                if answer.generation.spec.stream and answer.generation.is_accepted:
                    await Stream(answer, scope, send).run()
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
        writes = gather_writes(self._answer.formatter.whole(_in_order(generation), generation.usage()))
        start, headers = bytearray(), [(b"content-type", b"application/json")]
        for data in writes:
            start += data
            if len(start) > _MEASURED_BYTES:
                break
            await asyncio.sleep(0)
        else:
            headers.append((b"content-length", b"%d" % len(start)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send_each(send, chain([bytes(start)], writes))
        await send({"type": "http.response.body"})


async def _outlast_waiting_time(answer: Answering) -> None:
    """Under --max-waiting-time, a queued request may yet get a 429. So hold its status back until that time is over."""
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
