"""The probes of shared memory. Only those of an XPU's pool need Paddle."""

import sys
import time

import numpy as np

from cache_manager.pools.trial import copy_speeds, share_across_processes
from ipc.command import python_command, running
from ipc.group import SharedGroup, create_group
from ipc.memory import Handle

_FLOATS = 4096
_ROUNDS = 200


def shared_pool(device: str) -> str:
    share_across_processes(device)
    return "two processes saw each other's writes"


def copies(device: str, other_device: str | None = None) -> str:
    return ", ".join(f"{name} {speed / 1e9:.1f} GB/s" for name, speed in copy_speeds(device, other_device).items())


def cpu_all_reduce() -> str:
    memory = create_group(2)
    handle = memory.handle
    with running(python_command(__name__, *map(str, (handle.pid, handle.fd, handle.inode)))):
        seconds = _reduce(handle, 0)
    return f"2 ranks summed {_FLOATS} floats exactly, through shared memory, in {seconds * 1e6:.0f} µs"


def _reduce(handle: Handle, rank: int) -> float:
    """The median of a sum's seconds, which leaves out the first one's wait for the other rank."""
    group = SharedGroup(handle, rank, 2, lambda: None)
    ramp = np.arange(_FLOATS, dtype=np.float32)
    times = []
    for turn in range(_ROUNDS):
        values, began = ramp * (rank + 1) + turn, time.perf_counter()
        group.all_reduce(values)
        times.append(time.perf_counter() - began)
        if rank == 0 and not np.array_equal(values, 3 * ramp + 2 * turn):
            raise ArithmeticError(f"sum {turn} is wrong")
    return float(np.median(times))


if __name__ == "__main__":
    _reduce(Handle(*map(int, sys.argv[1:])), 1)
