"""A worker's side of the cache manager. It maps a pool, and has no way to make one."""

from cache_manager.pools import open_pool
from cache_manager.pools.interface import PoolArray, backend_of
from ipc.channel import Line
from ipc.child import Child
from ipc.kv import KVShape
from ipc.messages import Assign, Grant, PoolClaim


def free_bytes(device: str, *, in_one_piece: bool = False) -> int | None:
    """On a card, as its driver counts them. None if the device's memory is the host's."""
    backend = backend_of(device)
    return backend.largest_pool_bytes(device) if in_one_piece else backend.free_bytes(device)


def claim_pools(child: Child, manager: Line, task: Assign, shape: KVShape) -> tuple[PoolArray, PoolArray | None]:
    """The worker's pool, and the draft model's if it runs one."""
    manager.send(PoolClaim(task.replica, task.rank))
    grant, size, speculation = child.expect(Grant, manager), task.settings.block_size, task.settings.speculation
    pool = open_pool(grant.handle, shape, size).array
    if not (grant.draft and speculation and speculation.draft):
        return pool, None
    return pool, open_pool(grant.draft, speculation.draft.shape, size).array
