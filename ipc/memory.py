"""Shared memory as memfds, which need no room in /dev/shm and vanish with their last user."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipc.codec import message
from ipc.libc import checked, libc, memfd_create


@message
class Handle:
    """How another process of the same user opens a memfd."""

    pid: int
    fd: int
    inode: int


@message
class CardHandle:
    """How another process, which sees the same cards in the same order, opens memory on one of them."""

    device: str
    size: int
    ticket: Any  # the vendor's


PoolHandle = Handle | CardHandle


class Memfd:
    """The owner's side. Its handle works until the object is dropped."""

    def __init__(self, name: str, size: int) -> None:
        self.fd = memfd_create(f"paddock-{name}")
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, size)
        self.handle = Handle(os.getpid(), self.fd, os.fstat(self.fd).st_ino)


@contextmanager
def opened(handle: Handle) -> Iterator[int]:
    fd = os.open(f"/proc/{handle.pid}/fd/{handle.fd}", os.O_RDWR)
    try:
        if os.fstat(fd).st_ino != handle.inode:
            raise FileNotFoundError(f"process {handle.pid} no longer holds this shared memory")
        yield fd
    finally:
        os.close(fd)


def map_fd(fd: int, *, writable: bool = True) -> NDArray[np.uint8]:
    """Map a whole file until the last view of the array is dropped. Unlike `mmap.mmap`, this keeps no descriptor."""
    size = os.fstat(fd).st_size
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = checked(libc.mmap(None, size, protection, mmap.MAP_SHARED, fd, 0))
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False  # Other threads may outlast `atexit`.
    array = np.frombuffer(memoryview(memory), np.uint8)
    array.flags.writeable = writable
    return array


def map_handle(handle: Handle, *, writable: bool = True) -> NDArray[np.uint8]:
    with opened(handle) as fd:
        return map_fd(fd, writable=writable)
