"""The memory that requests may take in a front end, out of what the machine or its container has free.

A request *claims* what it holds while it waits, and is refused if that does not fit. Work on a thread *borrows* its
peak, and waits for other work to end if that does not fit. Nothing waits for a claim, so nothing can wait in a circle.
All calls are made on the event loop.
"""

import asyncio
import time
from contextlib import ExitStack, suppress

import psutil
from typing_extensions import Self

from ipc.sizes import readable
from launcher.devices.machine import free_memory
from launcher.frontend.errors import ApiError
from launcher.frontend.heap import allocate_objects_with_malloc, return_free_pages

MIN_BYTES, MAX_BYTES = 128 << 20, 4 << 30
_SHARE = 0.7  # of what is free. The rest is for the overdraft, the cache of pixels, and what no one counts.
_OVERDRAFT = 1.15  # for small requests, and for answers that have begun
_SMALL_BYTES = 1 << 20
_MEASURE_EVERY_S = 1.0
_LARGE_BYTES = 16 << 20  # From this much on, it is worth giving back.
_TRIM_DELAY_S = 1.0  # A request's memory is freed a little after its claim closes.


class Budget:
    def __init__(self) -> None:
        self.taken = 0
        self.front_ends = 1  # on this host, which have equal shares
        self._loans: set[asyncio.Future[None]] = set()
        self._limit = self._idle_size = self._most_taken = 0
        self._measure_at = 0.0
        self._owes_pages = False  # Free pages are to be returned: from a large peak until little is taken.

    @property
    def limit(self) -> int:
        """It is measured anew every second, since workers and their pools come and go."""
        if (now := time.monotonic()) >= self._measure_at:
            self._measure_at = now + _MEASURE_EVERY_S
            with suppress(OSError):  # With no descriptor to spare, the last figure stands.
                self._measure()
        return min(max(self._limit, MIN_BYTES), MAX_BYTES)

    def _measure(self) -> None:
        """What this process has grown by since it was last idle is the requests' own, so it counts as free."""
        size = psutil.Process().memory_info().rss
        self._idle_size = min(self._idle_size, size) if self.taken else size
        self._limit = int(_SHARE * (free_memory() / self.front_ends + size - self._idle_size))

    def fits(self, more: int, whole: int, *, has_begun: bool = False) -> bool:
        """Whether `more` bytes fit. `whole` is all that the asker would then hold: a sixteenth of it must stay free."""
        limit = self.limit * _OVERDRAFT if has_begun or whole <= _SMALL_BYTES else self.limit
        return self.taken + more + whole // 16 <= limit

    def add(self, change: int) -> None:
        self.taken += change
        if self.taken > self._most_taken:
            self._most_taken = self.taken
            if self.taken >= _LARGE_BYTES:
                allocate_objects_with_malloc()
                self._owes_pages = True
        elif self._owes_pages and self.taken < self._most_taken // 2:
            self._most_taken, self._owes_pages = self.taken, self.taken >= _SMALL_BYTES
            asyncio.get_running_loop().call_later(_TRIM_DELAY_S, return_free_pages)

    def could_fit(self, size: int) -> bool:
        return size + size // 16 <= self.limit

    def refusal(self, whole: int) -> ApiError:
        if self.could_fit(whole):
            return ApiError(429, "Open requests hold too much memory; try again soon.", code="queue_full")
        message = f"This request takes over {readable(whole)} of memory, more than this server has for it: split it up."
        return ApiError(413, message, code="request_too_large")

    async def borrow(self, until: ExitStack, size: int) -> None:
        """Hold `size` bytes until the stack `until` closes. Raises `ApiError`. The caller sets the deadline."""
        while self._loans and not self.fits(size, size):
            await asyncio.wait(self._loans, return_when=asyncio.FIRST_COMPLETED)
        until.enter_context(Claim()).grow(size)
        self._loans.add(repaid := asyncio.get_running_loop().create_future())
        until.callback(self._loans.remove, repaid)
        until.callback(repaid.set_result, None)


MEMORY = Budget()  # Like the memory itself, it belongs to the process.


class Claim:
    def __init__(self) -> None:
        self.size = 0

    def grow(self, more: int, *, has_begun: bool = False) -> None:
        """Raises `ApiError`."""
        if not MEMORY.fits(more, self.size + more, has_begun=has_begun):
            raise MEMORY.refusal(self.size + more)
        self.size += more
        MEMORY.add(more)

    def take_over(self, size: int) -> None:
        """As `grow`, but it is never refused. It is for memory that another claim held until a moment ago."""
        self.size += size
        MEMORY.add(size)

    def shrink(self, less: int) -> None:
        self.size -= less
        MEMORY.add(-less)

    def close(self) -> None:
        self.shrink(self.size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
