"""The images that the launcher holds: those of open requests, up to a limit, and the latest others, for reuse."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from launcher.api.errors import ApiError

MAX_HELD_BYTES = 1 << 30
MAX_SPARE_BYTES = 128 << 20
_CORES_PER_THREAD = 8  # The cores belong to the workers.
_MAX_THREADS = 4


@dataclass
class _Entry:
    pixels: Future[list[bytes]]
    size: int
    users: int = 0


class Shelf:
    """Call it on the event loop. What it grants lasts until the caller closes the `ExitStack` that it passed."""

    def __init__(self) -> None:
        threads = min(-(-len(os.sched_getaffinity(0)) // _CORES_PER_THREAD), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(threads, "decode-images")
        self._held: dict[bytes, _Entry] = {}
        self._spare: dict[bytes, _Entry] = {}  # oldest first
        self._spare_bytes = self._held_bytes = 0

    def reserve(self, until: ExitStack, size: int) -> None:
        self._take(size)
        until.callback(self._take, -size)

    def pixels(
        self, until: ExitStack, digest: bytes, size: int, prepare: Callable[[], list[bytes]]
    ) -> Future[list[bytes]]:
        """Requests with the same image share one decoding, and one copy."""
        if digest not in self._held:
            self._take(size)
            if digest in self._spare:
                self._spare_bytes -= size
                self._held[digest] = self._spare.pop(digest)
            else:
                self._held[digest] = _Entry(self._threads.submit(prepare), size)
        self._held[digest].users += 1
        until.callback(self._release, digest)
        return self._held[digest].pixels

    def _take(self, size: int) -> None:
        if self._held_bytes + size > MAX_HELD_BYTES:
            raise ApiError(429, "Open requests hold too many images; try again soon.", code="queue_full")
        self._held_bytes += size

    def _release(self, digest: bytes) -> None:
        entry = self._held[digest]
        entry.users -= 1
        if entry.users:
            return
        del self._held[digest]
        self._held_bytes -= entry.size
        if not entry.pixels.cancel() and entry.pixels.done() and not entry.pixels.exception():
            self._spare[digest] = entry
            self._spare_bytes += entry.size
        while self._spare_bytes > MAX_SPARE_BYTES:
            self._spare_bytes -= self._spare.pop(next(iter(self._spare))).size
