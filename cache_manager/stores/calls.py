"""Threads for calls that may never return."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
_MAX_WAITING = 64


class CallThreads:
    """A fixed set of daemon threads. A ThreadPoolExecutor would not do: the interpreter joins its threads at exit."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._waiting: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._serve, name="store-call", daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if self._waiting.qsize() < _MAX_WAITING:
            self._waiting.put((future, call))
        else:
            future.set_exception(TimeoutError("earlier calls have not returned"))
        return future

    def stop(self) -> None:
        """Each thread ends when it is next free."""
        for _ in range(self._count):
            self._waiting.put(None)

    def _serve(self) -> None:
        for future, call in iter(self._waiting.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)


def result_within(future: Future[T], timeout_s: float) -> T:
    """A call that is late is given up: it is never started, or else left to run on alone."""
    if wait([future], timeout_s).not_done:
        future.cancel()
        raise TimeoutError("it is too slow, or hung")
    return future.result()
