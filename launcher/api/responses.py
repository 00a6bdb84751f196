"""Sending answers and errors to a client that may be slow, or gone."""

import asyncio

import anyio
from fastapi import Response
from starlette.types import Receive, Scope, Send

from launcher.api.errors import ApiError
from launcher.api.fields import Json
from launcher.api.generation import Generation
from launcher.api.intake import body_was_read
from launcher.api.shapes import Shape, to_json

COMMENT_INTERVAL_S = 2.0  # a stream is never silent for twice this long
_LINGER_S = 10.0
_CLIENT_LEFT = ApiError(400, "The client went away.")
_PIECES_PER_WRITE = 64  # a backlog is sent a little at a time, between other clients' turns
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
    def __init__(self, error: ApiError) -> None:
        super().__init__(to_json(error.body()), error.status, _ERROR_HEADERS.get(error.status), "application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        if not body_was_read(scope):
            # Closing on a client that is still sending would reset the connection, and lose it the error.
            with anyio.move_on_after(_LINGER_S):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


class AnswerResponse(Response):
    """Sends a generation. However that ends, its jobs end too."""

    def __init__(self, generation: Generation, shape: Shape, open_generations: set[Generation]) -> None:
        super().__init__()
        self._generation = generation
        self._shape = shape
        self._open_generations = open_generations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open_generations.add(self._generation)
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            if self._generation.order.stream:
                await _Stream(self._generation, self._shape).send_to(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.fail(_CLIENT_LEFT)
            self._open_generations.remove(self._generation)

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.fail(_CLIENT_LEFT)
        self._generation.pieces.clear()

    async def _whole(self) -> Response:
        generation = self._generation
        choices = [""] * len(generation.order.jobs)
        while not generation.error and (generation.pieces or not generation.ended):
            if generation.pieces:
                piece = generation.pieces.popleft()
                choices[piece.index] = self._shape.choice(piece)
            await _next_turn(generation)
        if generation.error:
            return ErrorResponse(generation.error)
        return Response(self._shape.whole(choices, generation.usage()), media_type="application/json")


class _Stream:
    """Server-sent events. One timer for the whole stream keeps it alive, so a token costs none."""

    def __init__(self, generation: Generation, shape: Shape) -> None:
        self._generation = generation
        self._shape = shape
        self._opening_chunks = shape.opening_chunks()  # sent with the first token: clients time the first chunk
        self._wrote_since_tick = False
        self._comment_due = False
        self._timer = asyncio.get_running_loop().call_later(COMMENT_INTERVAL_S, self._tick)

    async def send_to(self, send: Send) -> None:
        generation = self._generation
        try:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            while True:
                events = self._next_events()
                if generation.ended and not generation.pieces:
                    await send({"type": "http.response.body", "body": (events + self._last_events()).encode()})
                    return
                if events:
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
                await _next_turn(generation)
        finally:
            self._timer.cancel()

    def _tick(self) -> None:
        if not self._wrote_since_tick:
            self._comment_due = True
            self._generation.changed.set()
        self._wrote_since_tick = False
        self._timer = asyncio.get_running_loop().call_later(COMMENT_INTERVAL_S, self._tick)

    def _next_events(self) -> str:
        events = ": keep-alive\n\n" if self._comment_due else ""
        self._comment_due = False
        pieces = self._generation.pieces
        if not pieces:
            return events
        chunks, self._opening_chunks = self._opening_chunks, []
        for _ in range(min(len(pieces), _PIECES_PER_WRITE)):
            chunks += self._shape.chunks(pieces.popleft())
        self._wrote_since_tick = True
        return events + "".join([f"data: {chunk}\n\n" for chunk in chunks])

    def _last_events(self) -> str:
        generation = self._generation
        if generation.error:
            return f"data: {to_json(generation.error.body())}\n\n"
        if generation.order.include_usage:
            return f"data: {self._shape.usage_chunk(generation.usage())}\n\ndata: [DONE]\n\n"
        return "data: [DONE]\n\n"


async def _next_turn(generation: Generation) -> None:
    """Let other clients run, and return when there may be more to send. The cluster puts a deadline on every job."""
    if generation.pieces or generation.ended:
        await asyncio.sleep(0)
    else:
        generation.changed.clear()
        await generation.changed.wait()
