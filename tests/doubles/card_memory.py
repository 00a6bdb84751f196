"""Memory of imaginary cards: memfds that other processes can open, at addresses that the host cannot read."""

import itertools
import mmap
import os
import struct
import weakref

import numpy as np

CARD_BYTES = 8 << 30
_HANDLE = struct.Struct("<4Q32x")  # pid, descriptor, inode, card
_addresses = itertools.count(0x7000 << 48, 1 << 40)  # outside any process's address space


class Allocation:
    def __init__(self, card, fd, is_imported):
        self.card, self.fd, self.is_imported, self.address = card, fd, is_imported, next(_addresses)
        self.bytes = np.frombuffer(mmap.mmap(fd, 0), np.uint8)
        self.release = weakref.finalize(self, os.close, fd)

    def handle(self):
        return _HANDLE.pack(os.getpid(), self.fd, os.fstat(self.fd).st_ino, self.card)


def allocate(card, size):
    fd = os.memfd_create("card")
    os.ftruncate(fd, size)
    return Allocation(card, fd, False)


def open_handle(handle, card):
    """Raise ProcessLookupError for the exporter, LookupError on another card, and OSError once it has been freed."""
    pid, fd, inode, own_card = _HANDLE.unpack(handle)
    if pid == os.getpid():
        raise ProcessLookupError("a handle cannot be opened by its exporter")
    if card != own_card:
        raise LookupError(f"memory of card {own_card} cannot be opened on card {card}")
    if os.stat(f"/proc/{pid}/fd/{fd}").st_ino != inode:
        raise FileNotFoundError("its exporter has freed it")
    return Allocation(card, os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR), True)


def is_broken():
    """Every card fails, in the process whose id the file named by CARD_DOUBLE_FAULT holds."""
    try:
        with open(os.environ["CARD_DOUBLE_FAULT"]) as file:
            return file.read() == str(os.getpid())
    except (KeyError, FileNotFoundError):
        return False
