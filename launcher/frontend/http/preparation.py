"""A request from its arrival until its jobs are submitted. If its client leaves, all work for it is cancelled."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from starlette.requests import Request
from starlette.types import Receive, Scope

from launcher.frontend.deadlines import fail_after
from launcher.frontend.errors import ApiError
from launcher.frontend.memory import Claim
from launcher.frontend.replies import CLIENT_LEFT

BODY_DEADLINE_S = 60.0


def body_was_read(scope: Scope) -> bool:
    return "body_was_read" in scope["state"]


def client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "The client went away.")


async def wait_until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Preparation:
    def __init__(self, request: Request) -> None:
        self.claim = Claim()
        self.request = request
        self._scope = anyio.CancelScope()
        self._watcher: asyncio.Task[None] | None = None
        self._error: ApiError | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """`fail` cancels the body of this `with`, which then raises the error that was given to `fail`."""
        with self.claim, self._scope:
            try:
                yield
            finally:
                if self._watcher:
                    self._watcher.cancel()
        if self._error:
            raise self._error

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._scope.cancel()

    async def read_body(self, limit: int, claim: Claim) -> bytearray:
        """The body stays in the request's state, and a second call returns it. That call comes after an update."""
        request, body = self.request, bytearray()
        kept: bytearray | None = request.scope["state"].get("body")
        if kept:
            return kept
        _check_size(int(request.headers.get("content-length", 0)), limit)
        try:
            with fail_after(BODY_DEADLINE_S):
                while not body_was_read(request.scope):
                    message = await request.receive()
                    if message["type"] == "http.disconnect":
                        raise client_left()
                    if not message["more_body"]:
                        request.state.body_was_read = True
                    _check_size(len(body) + len(message["body"]), limit)
                    claim.grow(len(message["body"]))
                    body += message["body"]
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {BODY_DEADLINE_S:.0f} seconds.") from None
        request.state.body = body
        self._watcher = asyncio.create_task(self._watch_client())
        return body

    async def _watch_client(self) -> None:
        await wait_until_gone(self.request.receive)
        self.fail(client_left())


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The body is larger than {limit} bytes.", code="request_too_large")
