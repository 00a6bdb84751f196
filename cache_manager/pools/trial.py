"""Tries a device's pools for `paddock check`. These make a context on a card, so call them in a process of its own."""

import functools
import sys
import time
from collections.abc import Callable

import numpy as np

from cache_manager.pools import create_host_pool, create_pool, open_pool
from cache_manager.pools.copies import copy_blocks
from cache_manager.pools.interface import DeviceError, Pool
from ipc.codec import decode, encode
from ipc.command import python_command, run
from ipc.kv import KVShape

SHAPE, BLOCK_SIZE = KVShape(28, 4, 0, 4, 256, "trial"), 64  # blocks of 3.5 MiB, as a 7B model has
_BLOCKS = 16
_OPEN_TIMEOUT_S = 40


def share_across_processes(device: str) -> None:
    """Another process must see a block that this one wrote, and this one the copy that the other made of it."""
    pool = create_pool(device, "trial", SHAPE, 2, BLOCK_SIZE)
    written = np.random.default_rng().integers(0, 256, SHAPE.pool_shape(1, BLOCK_SIZE), np.uint8)
    copy_blocks([Pool("cpu", written)], [pool], [(0, 1)])
    other = run(python_command(__name__), _OPEN_TIMEOUT_S, encode(pool.handle))
    if other.returncode:
        last_words = other.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DeviceError(f"a second process cannot use the pool: {last_words or f'status {other.returncode}'}")
    read = np.zeros_like(written)
    copy_blocks([pool], [Pool("cpu", read)], [(2, 0)])
    if not np.array_equal(read, written):
        raise DeviceError("two processes do not see the same bytes in the pool")


def copy_speeds(device: str, other_device: str | None = None, blocks: int = _BLOCKS) -> dict[str, float]:
    """In bytes a second, for blocks of which no two are neighbours on both sides."""
    pool = create_pool(device, "trial", SHAPE, blocks, BLOCK_SIZE)
    other = create_pool(other_device or device, "trial", SHAPE, blocks, BLOCK_SIZE)
    host = create_host_pool(device, "trial", SHAPE, blocks, BLOCK_SIZE)
    pairs = [(block, blocks + 1 - block) for block in range(1, blocks + 1)]
    routes = {"to host": (pool, host), "from host": (host, pool)}
    routes["between devices" if other_device else "within the device"] = (pool, other)
    size = blocks * SHAPE.block_bytes(BLOCK_SIZE)
    return {
        name: size / least_seconds(functools.partial(copy_blocks, [source], [target], pairs))
        for name, (source, target) in routes.items()
    }


def least_seconds(action: Callable[[], object]) -> float:
    """The first of the rounds pays for page faults and for linking cards."""
    times = [time.perf_counter()]
    for _ in range(4):
        action()
        times.append(time.perf_counter())
    return float(np.diff(times).min())


if __name__ == "__main__":
    opened = open_pool(decode(sys.stdin.buffer.read()), SHAPE, BLOCK_SIZE)
    copy_blocks([opened], [opened], [(1, 2)])
