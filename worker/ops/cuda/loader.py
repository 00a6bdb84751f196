"""Copies weights from the host's shared memory to a card, at the speed of the bus.

A restarted worker's streams wait for this. The driver's own copy of ordinary memory is one thread that faults each page
in and stages it, so several threads do that here, each through a pinned buffer of its own.
"""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from cache_manager.pools.driver import call, enter

_PIECE_BYTES = 4 << 20
_MOST_THREADS = 12


class WeightLoader:
    def __init__(self, card: int, threads: int) -> None:
        self._own = threading.local()
        self._threads = ThreadPoolExecutor(min(threads, _MOST_THREADS), "weights", self._begin, (card,))

    def copy(self, target: int, source: NDArray[np.uint8]) -> None:
        """It returns once the card has the bytes."""
        starts = range(0, len(source), _PIECE_BYTES)
        list(self._threads.map(partial(self._copy_piece, target, source), starts))

    def _begin(self, card: int) -> None:
        enter(card)
        self._own.buffer = int(call(driver.cuMemAllocHost, _PIECE_BYTES))

    def _copy_piece(self, target: int, source: NDArray[np.uint8], start: int) -> None:
        piece = source[start : start + _PIECE_BYTES]
        ctypes.memmove(self._own.buffer, piece.ctypes.data, len(piece))
        call(driver.cuMemcpyHtoD, target + start, self._own.buffer, len(piece))
