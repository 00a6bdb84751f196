"""Small pools of known bytes."""

import itertools
import subprocess
import sys
from contextlib import contextmanager

import numpy as np

from cache_manager.pools import create_pool
from cache_manager.pools.copies import copy_blocks
from cache_manager.pools.interface import Pool
from ipc.codec import encode
from ipc.kv import KVShape

BLOCK_SIZE, BLOCKS = 4, 24
_PROLOGUE = """
from cache_manager.pools import open_pool
from ipc.codec import decode
from tests.pools.blocks import *
handle = decode(bytes.fromhex(input()))
"""


def split(ranks, layers=3, head_bytes=8):
    """Three heads over any number of ranks: unevenly over two, with copies over four."""
    firsts = [3 * rank // ranks for rank in range(ranks + 1)]
    return [KVShape(layers, 3, a, max(b - a, 1), head_bytes, "test") for a, b in itertools.pairwise(firsts)]


EVERY = [(block, block) for block in range(BLOCKS + 1)]
PAIRS = [(20, 1), (3, 9), (4, 10), (5, 11), (5, 12), (BLOCKS, 2), (1, BLOCKS)]
WHOLE = split(1)[0]


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, WHOLE.pool_shape(BLOCKS + 1, BLOCK_SIZE), np.uint8)


def filled(pools, seed):
    copy_blocks([Pool("cpu", noise(seed))], pools, EVERY)
    return pools


def replica(devices, ranks, seed):
    shapes = enumerate(split(ranks))
    return filled([create_pool(devices[i % 2], "test", shape, BLOCKS, BLOCK_SIZE) for i, shape in shapes], seed)


def assert_holds(pools, whole):
    for pool in pools:
        read = np.zeros(pool.array.shape, np.uint8)
        copy_blocks([pool], [Pool("cpu", read, pool.first_head)], EVERY)
        assert np.array_equal(read, whole[:, :, :, pool.first_head : pool.first_head + read.shape[3]])


def copied(source, target, pairs=PAIRS):
    for start, to in pairs:
        target[:, :, to] = source[:, :, start]
    return target


@contextmanager
def other_process(code, handle=None):
    """It runs `code` with this module's names, and `handle`. Yields it with what it printed, and kills it."""
    command = [sys.executable, "-u", "-c", f"{_PROLOGUE}{code}\ninput()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            print(encode(handle).hex(), file=process.stdin, flush=True)
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()
