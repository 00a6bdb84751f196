"""Shared memory as memfds, which need no room in /dev/shm and vanish with their last user."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ipc.codec import message
from ipc.libc import memfd_create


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
