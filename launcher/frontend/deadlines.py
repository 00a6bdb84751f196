"""Deadlines that leave out the time for which the front end was suspended or stalled, which is no client's fault."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

_STEPS = 20
_STALL_S = 0.5


class Timer:
    """Waits in short steps, and repeats a step that a stall made late.

    So whatever a client sent during the stall is read before the timer expires.
    """

    def __init__(self, seconds: float, on_expiry: Callable[[], object]) -> None:
        self._step_s, self._on_expiry = seconds / _STEPS, on_expiry
        self._wait(_STEPS)

    def cancel(self) -> None:
        self._handle.cancel()

    def _wait(self, steps: int) -> None:
        self._handle = asyncio.get_running_loop().call_later(self._step_s, self._step, steps)

    def _step(self, steps: int) -> None:
        if asyncio.get_running_loop().time() - self._handle.when() > _STALL_S:
            self._wait(steps)
        elif steps > 1:
            self._wait(steps - 1)
        else:
            self._on_expiry()


@contextmanager
def move_on_after(seconds: float) -> Iterator[anyio.CancelScope]:
    with anyio.CancelScope() as scope:
        timer = Timer(seconds, scope.cancel)
        try:
            yield scope
        finally:
            timer.cancel()


@contextmanager
def fail_after(seconds: float) -> Iterator[None]:
    """Raises `TimeoutError`."""
    with move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise TimeoutError
