"""Maps shared memory as NumPy arrays. The controller has none, and starts sooner without NumPy."""

import ctypes
import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from ipc.libc import checked, libc
from ipc.memory import Handle, opened

_HUGE_PAGE, _MAP_FIXED, _MADV_COLLAPSE = 2 << 20, 0x10, 25


def map_fd(fd: int, *, writable: bool = True) -> NDArray[np.uint8]:
    """Map a whole file until the last view of the array is dropped. Unlike `mmap.mmap`, this keeps no descriptor."""
    size = os.fstat(fd).st_size
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    room = size + _HUGE_PAGE  # A file's huge pages are mapped as such only at an address that they divide.
    reserved = checked(libc.mmap(None, room, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
    address = reserved + -reserved % _HUGE_PAGE
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, libc.munmap, reserved, room).atexit = False  # Other threads may outlast `atexit`.
    checked(libc.mmap(address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, fd, 0))
    array = np.frombuffer(memoryview(memory), np.uint8)
    array.flags.writeable = writable
    return array


def with_huge_pages(fresh: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Give a new file's mapping huge pages, where Linux (6.1 and later) has some.

    They are filled, mapped and read faster. Clearing them is most of the work, so all this process's cores share it.
    """

    def collapse(start: int) -> None:
        fresh[start] = 0  # Linux passes over a range with no page at all.
        libc.madvise(fresh.ctypes.data + start, _HUGE_PAGE, _MADV_COLLAPSE)  # If it fails, small pages serve.

    starts, cores = range(0, fresh.size - _HUGE_PAGE + 1, _HUGE_PAGE), len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(lambda core: list(map(collapse, starts[core::cores])), range(cores)))
    return fresh


def map_handle(handle: Handle, *, writable: bool = True) -> NDArray[np.uint8]:
    with opened(handle) as fd:
        return map_fd(fd, writable=writable)
