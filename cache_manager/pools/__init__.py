"""KV memory, behind one interface for every kind of device."""

from dataclasses import replace

from cache_manager.pools.interface import Pool, backend_of
from ipc.kv import KVShape
from ipc.memory import CardHandle, PoolHandle


def create_pool(device: str, name: str, shape: KVShape, blocks: int, block_size: int) -> Pool:
    """With `create_host_pool`, the only place where KV memory is allocated. The scratch block is on top of `blocks`."""
    pool = backend_of(device).create(device, name, shape.pool_shape(blocks + 1, block_size))
    return replace(pool, first_head=shape.first_head)


def create_host_pool(device: str, name: str, shape: KVShape, blocks: int, block_size: int) -> Pool:
    """For devices of this one's kind. It holds every head."""
    return backend_of(device).create_host(device, name, shape.whole().pool_shape(blocks + 1, block_size))


def open_pool(handle: PoolHandle, shape: KVShape, block_size: int, *, writable: bool = True) -> Pool:
    device = handle.device if isinstance(handle, CardHandle) else "cpu"
    return Pool(
        device, backend_of(device).open_array(handle, shape.pool_shape(-1, block_size), writable), shape.first_head
    )
