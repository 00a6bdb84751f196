"""A worker's side of the cache manager. It maps a pool, and has no way to make one."""

import numpy as np
from numpy.typing import NDArray

from cache_manager.pools.cpu import map_pool
from ipc.channel import Line
from ipc.child import Child
from ipc.kv import KVShape
from ipc.messages import Assign, Claim, Grant


def claim_pool(child: Child, manager: Line, task: Assign, shape: KVShape) -> NDArray[np.uint8]:
    manager.send(Claim(task.replica, task.rank))
    return map_pool(child.expect(Grant, manager).handle, shape, task.settings.block_size)
