"""KV memory in RAM: a CPU device's pool, and the host pool."""

import math
import mmap

import numpy as np
from numpy.typing import NDArray

from ipc.kv import KVShape
from ipc.libc import libc
from ipc.memory import Handle, Memfd, map_handle

_MADV_POPULATE_WRITE = 23


def create_pool(name: str, shape: KVShape, blocks: int, block_size: int) -> Memfd:
    """The only place where KV memory is allocated. The scratch block comes on top of `blocks`."""
    return Memfd(f"kv-{name}", math.prod(shape.pool_shape(blocks + 1, block_size)))


def map_pool(handle: Handle, shape: KVShape, block_size: int, *, writable: bool = True) -> NDArray[np.uint8]:
    return map_handle(handle, writable=writable).reshape(shape.pool_shape(-1, block_size))


def populate(pool: NDArray[np.uint8], first_block: int, end_block: int) -> None:
    """Back these blocks with pages, changing no byte. If the kernel cannot, the first write does it instead."""
    for layer in pool:
        for blocks in layer[:, first_block:end_block]:
            slack = blocks.ctypes.data % mmap.PAGESIZE
            libc.madvise(blocks.ctypes.data - slack, blocks.nbytes + slack, _MADV_POPULATE_WRITE)
