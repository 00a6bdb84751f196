"""The ranks of a CPU replica exchange data through shared memory.

Each rank has a semaphore and two slots. An exchange is: write your slot, meet the others, read theirs. Exchanges
alternate between the two slots, so a rank that runs one exchange ahead overwrites nothing that is still being read.
"""

import ctypes
import os
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ipc.libc import checked, libc
from ipc.mapping import map_fd, map_handle
from ipc.memory import Handle, Memfd

_SEMAPHORE_BYTES = 128  # a sem_t, on cache lines of its own
_SLOT_BYTES = 1 << 20
_SLOT_FLOATS = _SLOT_BYTES // 4
_SPIN_S = 0.002
_SLEEP_NS = 100_000_000


def create_group(size: int) -> Memfd:
    memfd = Memfd("group", size * (_SEMAPHORE_BYTES + 2 * _SLOT_BYTES))
    memory = map_fd(memfd.fd)
    for rank in range(size):
        checked(libc.sem_init(memory.ctypes.data + rank * _SEMAPHORE_BYTES, 1, 0))
    return memfd


class Alone:
    """The group of a model that is not split."""

    rank, size = 0, 1

    def all_reduce(self, values: NDArray[np.float32]) -> None:
        pass

    def gather(self, values: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        return [values]


class SharedGroup:
    def __init__(self, handle: Handle, rank: int, size: int, note_wait: Callable[[], None]) -> None:
        self.rank, self.size = rank, size
        self._note_wait = note_wait
        memory = map_handle(handle)
        self._others = [memory.ctypes.data + index * _SEMAPHORE_BYTES for index in range(size)]
        self._semaphore = self._others.pop(rank)
        self._slots = list(memory[size * _SEMAPHORE_BYTES :].view(np.float32).reshape(2, size, _SLOT_FLOATS))

    def all_reduce(self, values: NDArray[np.float32]) -> None:
        if self.size == 1:
            return
        flat = values.reshape(-1)
        for start in range(0, flat.size, _SLOT_FLOATS):
            piece = flat[start : start + _SLOT_FLOATS]
            parts = self._exchange(piece)
            np.add(parts[0], parts[1], out=piece)
            for rank in range(2, self.size):
                piece += parts[rank]

    def gather(self, values: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        if self.size == 1:
            return [values]
        flat = values.reshape(-1)
        gathered = np.empty((self.size if self.rank == 0 else 0, flat.size), np.float32)
        for start in range(0, flat.size, _SLOT_FLOATS):
            piece = flat[start : start + _SLOT_FLOATS]
            gathered[:, start : start + piece.size] = self._exchange(piece)[: len(gathered)]
        return [part.reshape(values.shape) for part in gathered]

    def broadcast(self, values: NDArray[np.int32]) -> NDArray[np.int32]:
        """Give every rank rank 0's flat array, of any length. The other ranks' arguments are ignored."""
        if self.size == 1:
            return values
        length = self._exchange(np.array([values.size], np.int32).view(np.float32))[0].view(np.int32)[0]
        result = values if self.rank == 0 else np.zeros(length, np.int32)
        for start in range(0, length, _SLOT_FLOATS):
            piece = result[start : start + _SLOT_FLOATS].view(np.float32)
            piece[:] = self._exchange(piece)[0]
        return result

    def barrier(self) -> None:
        for semaphore in self._others:
            libc.sem_post(semaphore)
        for _ in self._others:
            self._wait()

    def _exchange(self, piece: NDArray[np.float32]) -> NDArray[np.float32]:
        self._slots.reverse()
        parts: NDArray[np.float32] = self._slots[0][:, : piece.size]
        parts[self.rank] = piece
        self.barrier()
        return parts

    def _wait(self) -> None:
        """The launcher's watchdog is this wait's deadline: it sees who waits, and blames the rank that does not."""
        spin_until = time.monotonic() + _SPIN_S
        while libc.sem_trywait(self._semaphore):
            if time.monotonic() < spin_until:
                os.sched_yield()  # Ranks may outnumber the cores.
                continue
            self._note_wait()
            wake_at = (ctypes.c_long * 2)(*divmod(time.time_ns() + _SLEEP_NS, 10**9))
            if not libc.sem_timedwait(self._semaphore, wake_at):
                return
