"""KV memory in RAM, as memfds."""

import math
import mmap

import numpy as np
from numpy.typing import NDArray

from cache_manager.pools.interface import Pool, Span
from ipc.libc import libc
from ipc.mapping import map_fd, map_handle
from ipc.memory import Handle, Memfd

_MADV_POPULATE_WRITE = 23


def create(device: str, name: str, shape: tuple[int, ...]) -> Pool:
    memfd = Memfd(f"kv-{name}", math.prod(shape))
    return Pool("cpu", map_fd(memfd.fd).reshape(shape), handle=memfd.handle, keeps=memfd)


create_host = create


def open_array(handle: Handle, shape: tuple[int, ...], writable: bool) -> NDArray[np.uint8]:
    return map_handle(handle, writable=writable).reshape(shape)


def copy(spans: list[Span]) -> None:
    def view(pool: Pool, offset: int, span: Span) -> NDArray[np.uint8]:
        return np.ndarray((span.rows, span.width), np.uint8, pool.array, offset, (pool.pitch, 1))

    for span in spans:
        view(span.target, span.target_offset, span)[:] = view(span.source, span.source_offset, span)


def free_bytes(device: str) -> None:
    return None


largest_pool_bytes = free_bytes


def populate(pool: NDArray[np.uint8], first_block: int, end_block: int) -> None:
    """Back these blocks with pages, changing no byte. If the kernel cannot, the first write does it instead."""
    for layer in pool:
        for blocks in layer[:, first_block:end_block]:
            slack = blocks.ctypes.data % mmap.PAGESIZE
            libc.madvise(blocks.ctypes.data - slack, blocks.nbytes + slack, _MADV_POPULATE_WRITE)
