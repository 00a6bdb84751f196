"""Reading and preparing request bodies, so that a big or slow one delays no other."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import anyio
from fastapi import Request
from starlette.types import Scope

from launcher.api.errors import ApiError
from launcher.api.media.data_urls import Lifted, lift

T = TypeVar("T")

MAX_BODY_BYTES = 4 << 20  # parsing JSON holds the GIL, so this also bounds the pause that one body can cause
MAX_BODY_WITH_IMAGES_BYTES = 64 << 20
BODY_DEADLINE_S = 60.0
_SMALL_BYTES = 4 << 10  # quicker to prepare than to hand to a thread
_MEDIUM_BYTES = 128 << 10
_MAX_HELD_BYTES = 256 << 20


def body_was_read(scope: Scope) -> bool:
    return "body_was_read" in scope["state"]


class Intake:
    """Small bodies are prepared at once. Medium and large ones have a thread each, and wait only for their own kind."""

    def __init__(self) -> None:
        self._medium = ThreadPoolExecutor(1, "prepare-medium")
        self._large = ThreadPoolExecutor(1, "prepare-large")
        self._held_bytes = 0

    async def take(self, request: Request, prepare: Callable[[bytes], T]) -> T:
        return (await self._take(request, prepare, MAX_BODY_BYTES))[0]

    async def take_with_images(self, request: Request, prepare: Callable[[bytes], T]) -> tuple[T, Lifted]:
        """The body may be larger, by its data URLs. Then `prepare` gets it without them."""
        return await self._take(request, prepare, MAX_BODY_WITH_IMAGES_BYTES)

    async def _take(self, request: Request, prepare: Callable[[bytes], T], limit: int) -> tuple[T, Lifted]:
        _check_size(int(request.headers.get("content-length", 0)), limit)
        body = bytearray()
        try:
            await self._read_into(body, request, limit)
            if len(body) <= _SMALL_BYTES:
                return prepare(bytes(body)), {}
            loop = asyncio.get_running_loop()
            if len(body) <= _MEDIUM_BYTES:
                return await loop.run_in_executor(self._medium, prepare, bytes(body)), {}
            return await loop.run_in_executor(self._large, _prepare_large, prepare, body)
        finally:
            self._held_bytes -= len(body)

    def close(self) -> None:
        self._medium.shutdown(wait=False, cancel_futures=True)
        self._large.shutdown(wait=False, cancel_futures=True)

    async def _read_into(self, body: bytearray, request: Request, limit: int) -> None:
        try:
            with anyio.fail_after(BODY_DEADLINE_S):
                while not body_was_read(request.scope):
                    message = await request.receive()
                    if message["type"] == "http.disconnect":
                        raise ApiError(400, "The client went away.")
                    if not message["more_body"]:
                        request.state.body_was_read = True
                    body += message["body"]
                    self._held_bytes += len(message["body"])
                    _check_size(len(body), limit)
                    if len(body) > _MEDIUM_BYTES and self._held_bytes > _MAX_HELD_BYTES:
                        raise ApiError(429, "Too many large requests are waiting; try again soon.", code="queue_full")
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {BODY_DEADLINE_S:.0f} seconds.") from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The body is larger than {limit} bytes.", code="request_too_large")


def _prepare_large(prepare: Callable[[bytes], T], body: bytearray) -> tuple[T, Lifted]:
    parts = (bytes(body), {}) if len(body) <= MAX_BODY_BYTES else lift(body, MAX_BODY_BYTES)
    if parts is None:
        raise ApiError(413, f"Images aside, the body is larger than {MAX_BODY_BYTES} bytes.", code="request_too_large")
    gc.disable()  # A million tiny lists would set off the collector again and again, for a second, under the GIL.
    try:
        return prepare(parts[0]), parts[1]
    finally:
        gc.enable()
