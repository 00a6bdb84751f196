"""Work for requests that is too slow for the event loop. It takes turns on a few threads, within the memory budget."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from launcher.frontend.deadlines import move_on_after
from launcher.frontend.errors import ApiError, drop_frames
from launcher.frontend.heap import return_free_pages
from launcher.frontend.memory import MEMORY

T = TypeVar("T")

DEADLINE_S = 120.0
_TRIM_FROM_BYTES = 32 << 20
_this_thread = threading.local()


class _Abandoned(BaseException):
    """Not an `Exception`, so that no library takes it for a bad file."""


def stop_if_abandoned() -> None:
    """Long work calls this now and then, and so ends once no one waits for it."""
    if (turn := getattr(_this_thread, "turn", None)) and turn.is_abandoned:
        raise _Abandoned


@dataclass(eq=False)
class _Turn:
    cost: int
    peak_bytes: int
    since: float = field(default_factory=time.monotonic)
    has_come: asyncio.Event = field(default_factory=asyncio.Event)
    is_abandoned: bool = False


class Turns:
    """The next turn goes to the highest ratio of time waited to cost. So small work overtakes, and none starves."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._idle_threads = threads
        self._waiting: set[_Turn] = set()

    async def run(self, work: Callable[[], T], *, cost: int, peak_bytes: int) -> T:
        """`cost` grows with the time that `work` takes. Cancelling the call gives up the turn, or the work."""
        with move_on_after(DEADLINE_S):
            return await self._run(work, _Turn(max(cost, 1), peak_bytes))
        raise ApiError(429, "Too many large requests are waiting to be read; try again soon.", code="queue_full")

    async def _run(self, work: Callable[[], T], turn: _Turn) -> T:
        with ExitStack() as held:
            held.callback(self._leave, turn)
            self._waiting.add(turn)
            self._call_next()
            await turn.has_come.wait()
            await MEMORY.borrow(held, turn.peak_bytes)
            future = asyncio.get_running_loop().run_in_executor(self._threads, _on_thread, work, turn)
            try:
                outcome = await asyncio.shield(future)
            except asyncio.CancelledError:  # The thread and the memory are in use until the work has noticed.
                turn.is_abandoned, still_held = True, held.pop_all()
                future.add_done_callback(lambda _: still_held.close())
                raise
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]

    def _leave(self, turn: _Turn) -> None:
        self._waiting.discard(turn)
        if turn.has_come.is_set():  # Only then did it have a thread.
            self._idle_threads += 1
        self._call_next()

    def _call_next(self) -> None:
        if self._idle_threads and self._waiting:
            now = time.monotonic()
            turn = max(self._waiting, key=lambda each: (now - each.since) / each.cost)
            self._waiting.remove(turn)
            self._idle_threads -= 1
            turn.has_come.set()


def _on_thread(work: Callable[[], T], turn: _Turn) -> tuple[T] | BaseException:
    """Returns the work's error, or else its result, which is in a tuple to tell the two apart."""
    _this_thread.turn = turn
    try:
        return (work(),)
    except (ApiError, _Abandoned) as error:
        drop_frames(error)  # What the work had built is freed within its loan.
        return error
    except Exception as error:
        return error
    finally:
        if turn.peak_bytes >= _TRIM_FROM_BYTES:
            return_free_pages()
