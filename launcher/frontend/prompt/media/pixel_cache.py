"""The pixels that a front end holds: those of open requests, and the latest others, for reuse."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from launcher.frontend.memory import MEMORY, Claim

MAX_SPARE_BYTES = 128 << 20


@dataclass
class _Entry:
    pixels: list[bytes] | None
    claim: Claim = field(default_factory=Claim)
    decoding: asyncio.Lock = field(default_factory=asyncio.Lock)
    users: int = 0


class PixelCache:
    def __init__(self) -> None:
        self._held: dict[bytes, _Entry] = {}
        self._spare: dict[bytes, list[bytes]] = {}  # oldest first
        self._spare_bytes = 0

    async def pixels(
        self, until: ExitStack, digest: bytes, decode: Callable[[], Awaitable[list[bytes]]]
    ) -> list[bytes]:
        """Requests with the same image share one decoding, and one copy. If the first leaves, the next decodes it."""
        if digest not in self._held:
            self._held[digest] = _Entry(self._take_spare(digest) if digest in self._spare else None)
        entry = self._held[digest]
        entry.users += 1
        until.callback(self._release, digest)
        async with entry.decoding:
            if entry.pixels is None:
                entry.pixels = await decode()
            if not entry.claim.size:
                entry.claim.grow(_size(entry.pixels))
            return entry.pixels

    def _take_spare(self, digest: bytes) -> list[bytes]:
        self._spare_bytes -= _size(self._spare[digest])
        return self._spare.pop(digest)

    def _release(self, digest: bytes) -> None:
        entry = self._held[digest]
        entry.users -= 1
        if entry.users:
            return
        del self._held[digest]
        entry.claim.close()
        if entry.pixels:
            self._spare[digest] = entry.pixels
            self._spare_bytes += _size(entry.pixels)
        while self._spare_bytes > min(MAX_SPARE_BYTES, MEMORY.limit // 8):
            self._take_spare(next(iter(self._spare)))


def _size(pixels: list[bytes]) -> int:
    return sum(map(len, pixels))
