"""The time by which deadlines are judged."""

import asyncio
import time

TICK_S = 0.2
_LONGEST_TICK_S = 0.4  # A longer gap means that this process itself was stalled, which is nobody else's fault.


class Clock:
    def __init__(self) -> None:
        self.now = 0.0  # seconds that this process has been awake
        self._last = time.monotonic()

    async def tick(self, seconds: float = TICK_S) -> float:
        """Sleep, and return by how much `now` has moved."""
        await asyncio.sleep(seconds)
        elapsed, self._last = min(time.monotonic() - self._last, _LONGEST_TICK_S), time.monotonic()
        self.now += elapsed
        return elapsed
