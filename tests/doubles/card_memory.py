"""Memory of imaginary cards: memfds that other processes can open, at addresses that the host cannot read.

All processes with one `card_environment` draw on the same cards. Each allocation has a receipt in that environment's
folder, on which every process that maps it holds a lock. So memory comes back when the last of them lets go, or dies.
"""

import fcntl
import itertools
import mmap
import os
import struct
import weakref
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ipc.libc import memfd_create

CARD_BYTES = int(os.environ.get("CARD_DOUBLE_BYTES", 8 << 30))
_HANDLE = struct.Struct("<4Q32x")  # pid, descriptor, inode, card
_addresses = itertools.count(0x7000 << 48, 1 << 40)  # outside any process's address space


class Allocation:
    def __init__(self, card, fd, is_imported, receipts):
        self.card, self.fd, self.is_imported, self.address = card, fd, is_imported, next(_addresses)
        self.bytes = np.frombuffer(mmap.mmap(fd, 0), np.uint8)
        receipt = os.open(receipts / f"{card}-{os.fstat(fd).st_ino}-{self.bytes.size}", os.O_CREAT)
        fcntl.flock(receipt, fcntl.LOCK_SH)
        self.release = weakref.finalize(self, lambda: (os.close(fd), os.close(receipt)))

    def handle(self):
        return _HANDLE.pack(os.getpid(), self.fd, os.fstat(self.fd).st_ino, self.card)


@contextmanager
def _receipts(environment):
    folder = os.open(environment["CARD_DOUBLE_RECEIPTS"], os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield Path(environment["CARD_DOUBLE_RECEIPTS"])
    finally:
        os.close(folder)


def _used(receipts, card):
    used = 0
    for path in list(receipts.glob(f"{card}-*")):
        with path.open() as receipt:
            try:
                fcntl.flock(receipt, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                used += int(path.name.rpartition("-")[2])
    return used


def used_bytes(card, environment=os.environ):
    with _receipts(environment) as receipts:
        return _used(receipts, card)


def allocate(card, size, environment=os.environ):
    """Raise MemoryError past what is left, or past the largest piece that CARD_DOUBLE_PIECE_BYTES allows."""
    with _receipts(environment) as receipts:
        left = int(environment["CARD_DOUBLE_BYTES"]) - _used(receipts, card)
        if size > min(left, int(environment.get("CARD_DOUBLE_PIECE_BYTES", left))):
            raise MemoryError(f"out of memory on card {card}")
        fd = memfd_create("card")
        os.ftruncate(fd, size)
        return Allocation(card, fd, False, receipts)


def open_handle(handle, card):
    """Raise ProcessLookupError for the exporter, LookupError on another card, and OSError once it has been freed."""
    pid, fd, inode, own_card = _HANDLE.unpack(handle)
    if pid == os.getpid():
        raise ProcessLookupError("a handle cannot be opened by its exporter")
    if card != own_card:
        raise LookupError(f"memory of card {own_card} cannot be opened on card {card}")
    if os.stat(f"/proc/{pid}/fd/{fd}").st_ino != inode:
        raise FileNotFoundError("its exporter has freed it")
    with _receipts(os.environ) as receipts:
        return Allocation(card, os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR), True, receipts)


def is_broken():
    """Every card fails, in the process whose id the file named by CARD_DOUBLE_FAULT holds."""
    try:
        with open(os.environ["CARD_DOUBLE_FAULT"]) as file:
            return file.read() == str(os.getpid())
    except (KeyError, FileNotFoundError):
        return False
