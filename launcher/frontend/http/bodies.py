"""Reading and preparing request bodies, so that a big or slow one delays no other."""

import gc
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from launcher.frontend.errors import ApiError, drop_frames
from launcher.frontend.http.preparation import Preparation
from launcher.frontend.memory import MEMORY, Claim
from launcher.frontend.prompt.media.data_urls import Lifted, lift
from launcher.frontend.turns import Turns

T = TypeVar("T")

MAX_BODY_BYTES = 4 << 20
MAX_BODY_WITH_IMAGES_BYTES = 64 << 20
_SMALL_BYTES = 4 << 10  # quicker to prepare than to hand to a thread
_MEDIUM_BYTES = 128 << 10
_VALUE_BYTES = 64  # of Python objects, for each comma, colon and opening bracket
_TEXT_BYTES = 100  # for each byte, while it is tokenized and then as a token
_ONE_PROMPT_BYTES = 512 << 10  # A longer one is tokenized only once it is known to fit the context.


class Bodies:
    """Small bodies are prepared at once. Medium and large ones have a thread each, and wait only for their own kind."""

    def __init__(self) -> None:
        self._medium = Turns("prepare-medium")
        self._large = Turns("prepare-large")

    async def take(self, preparation: Preparation, prepare: Callable[[bytes], T]) -> T:
        """Read the body, and return what `prepare` makes of it."""
        with Claim() as claim:
            data = bytes(await preparation.read_body(MAX_BODY_BYTES, claim))
            return await self._prepare(prepare, data, _parsed_bytes(data) + _TEXT_BYTES * len(data))

    async def take_chat(self, preparation: Preparation, prepare: Callable[[bytes], T]) -> tuple[T, Lifted]:
        """As `take`, but images may make the body larger. They are then cut out, and returned beside the result."""
        with Claim() as claim:
            data, lifted = await self._without_images(await preparation.read_body(MAX_BODY_WITH_IMAGES_BYTES, claim))
            parsed = _parsed_bytes(data)
            chat = await self._prepare(prepare, data, parsed + _TEXT_BYTES * min(len(data), _ONE_PROMPT_BYTES))
        preparation.claim.grow(parsed)  # What was parsed stays in memory while its images are read.
        return chat, lifted

    async def _without_images(self, body: bytearray) -> tuple[bytes, Lifted]:
        if len(body) <= MAX_BODY_BYTES:
            return bytes(body), {}
        # The cost is fixed, as only the search takes time, and that stops after MAX_BODY_BYTES.
        work = partial(lift, body, MAX_BODY_BYTES)
        if parts := await self._large.run(work, cost=_MEDIUM_BYTES, peak_bytes=3 * MAX_BODY_BYTES):
            return parts
        raise ApiError(413, f"Images aside, the body is larger than {MAX_BODY_BYTES} bytes.", code="request_too_large")

    async def _prepare(self, prepare: Callable[[bytes], T], data: bytes, peak_bytes: int) -> T:
        if len(data) <= _SMALL_BYTES:
            return prepare(data)
        if len(data) <= _MEDIUM_BYTES:
            return await self._medium.run(partial(prepare, data), cost=len(data), peak_bytes=peak_bytes)
        peak_bytes = min(peak_bytes, MEMORY.limit // 2)  # This is a high guess, so it alone must never refuse a body.
        return await self._large.run(partial(_uncollected, prepare, data), cost=len(data), peak_bytes=peak_bytes)


def _parsed_bytes(data: bytes) -> int:
    return 2 * len(data) + _VALUE_BYTES * sum(map(data.count, b",:[{"))


def _uncollected(prepare: Callable[[bytes], T], data: bytes) -> T:
    gc.disable()  # A million tiny lists would set off the collector again and again, for a second, under the GIL.
    try:
        return prepare(data)
    except ApiError as error:
        drop_frames(error)
        raise
    finally:
        gc.enable()
