"""What a pool must do on any device. The module that imports these tests gives the fixture `devices`: two names."""

import gc
import signal

import numpy as np
import pytest

from cache_manager.client import free_bytes
from cache_manager.pools import create_host_pool, create_pool, open_pool, trial
from cache_manager.pools.copies import copy_blocks
from cache_manager.pools.interface import Pool
from ipc.codec import decode
from tests.pools.blocks import (
    BLOCK_SIZE,
    BLOCKS,
    EVERY,
    PAIRS,
    WHOLE,
    assert_holds,
    copied,
    noise,
    other_process,
    replica,
    split,
)


@pytest.mark.parametrize(("source_ranks", "target_ranks"), [(1, 1), (2, 2), (2, 1), (1, 4), (4, 2), (2, 3)])
def test_blocks_go_between_any_splits_and_nothing_else_changes(devices, source_ranks, target_ranks):
    sources, targets = replica(devices, source_ranks, 1), replica(devices[::-1], target_ranks, 2)
    copy_blocks(sources, targets, PAIRS)
    assert_holds(targets, copied(noise(1), noise(2)))
    assert_holds(sources, noise(1))


def test_blocks_go_within_a_pool(devices):
    pools, pairs = replica(devices, 2, 1), [(3, 9), (4, 10), (20, 1)]
    copy_blocks(pools, pools, pairs)
    assert_holds(pools, copied(noise(1), noise(1), pairs))


def test_blocks_come_back_from_the_host_pool_to_another_split(devices):
    host = [create_host_pool(devices[0], "test", split(2)[1], BLOCKS, BLOCK_SIZE)]
    copy_blocks(replica(devices, 2, 1), host, [(block, BLOCKS - block) for block, _ in EVERY])
    targets = replica(devices, 3, 2)
    copy_blocks(host, targets, PAIRS)
    assert_holds(targets, copied(noise(1)[:, :, ::-1], noise(2)))


def test_some_layers_go_alone(devices):
    pools, expected = replica(devices, 2, 1), noise(1)
    piece = Pool("cpu", np.zeros_like(expected[1:, :, :1], order="C"), first_layer=1)
    copy_blocks(pools, [piece], [(7, 0)])
    assert np.array_equal(piece.array[:, :, 0], expected[1:, :, 7])
    copy_blocks([piece], pools, [(0, 8)])
    expected[1:, :, 8] = expected[1:, :, 7]
    assert_holds(pools, expected)


def test_a_copy_that_cannot_be_made_writes_nothing(devices):
    sources, targets = replica(devices, 2, 1), replica(devices, 1, 2)
    for pairs in ([(1, 1), (BLOCKS + 1, 2)], [(1, 1), (2, -1)]):
        with pytest.raises(IndexError):
            copy_blocks(sources, targets, pairs)
    with pytest.raises(ValueError, match="head 1"):
        copy_blocks(sources[:1], targets, PAIRS)
    assert_holds(targets, noise(2))


def test_a_pool_outlives_a_killed_user_and_the_next_finds_what_it_wrote(devices):
    (pool,) = replica(devices[::-1], 1, 1)
    opening = "pools = [open_pool(handle, WHOLE, BLOCK_SIZE)]\n"
    with other_process(opening + "assert_holds(pools, noise(1)); filled(pools, 2); print(1)", pool.handle) as first:
        assert first[1]
    assert first[0].returncode == -signal.SIGKILL
    assert_holds([pool], noise(2))
    code = opening + "assert_holds(pools, noise(2)); print(list(pools[0].array.shape))"
    with other_process(code, pool.handle) as (_, shape):
        assert shape == str(list(noise(2).shape))


def test_another_managers_pool_is_a_source_and_cannot_be_opened_once_it_has_died(devices):
    code = f"(pool,) = replica({devices}, 1, 1); print(encode(pool.handle).hex())"
    with other_process(code) as (_, printed):
        handle, targets = decode(bytes.fromhex(printed)), replica(devices[::-1], 2, 2)
        copy_blocks([open_pool(handle, WHOLE, BLOCK_SIZE, writable=False)], targets, PAIRS)
    with pytest.raises(OSError):
        open_pool(handle, WHOLE, BLOCK_SIZE)
    assert_holds(targets, copied(noise(1), noise(2)))


def test_a_pool_is_taken_from_the_free_bytes_until_it_is_dropped(devices):
    gc.collect()
    before = free_bytes(devices[0])
    pool = create_pool(devices[0], "test", trial.SHAPE, 100, trial.BLOCK_SIZE)
    if pool.device == "cpu":
        assert before is None
    else:
        during, size = free_bytes(devices[0]), 100 * trial.SHAPE.block_bytes(trial.BLOCK_SIZE)
        del pool
        assert min(before, free_bytes(devices[0])) >= during + size


def test_the_trials_of_paddock_check_pass(devices):
    trial.share_across_processes(devices[1])
    assert set(trial.copy_speeds(*devices, blocks=2)) == {"to host", "from host", "between devices"}
