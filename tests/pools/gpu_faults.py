"""What only the double of the driver can show. test_contract.py runs this in a process that has it."""

import ctypes
import gc
import os
import weakref

import numpy as np
import pytest
from cuda.bindings import driver

from cache_manager.pools import create_host_pool, create_pool, gpu, open_pool
from cache_manager.pools.card_array import CardArray
from cache_manager.pools.copies import copy_blocks
from cache_manager.pools.driver import call, visiting
from cache_manager.pools.interface import DeviceError, Pool
from tests.doubles import card_memory, cuda_driver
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
)
from worker.ops.cuda.loader import WeightLoader

CARDS = ["gpu:0", "gpu:1"]


def test_the_exporter_cannot_open_its_own_handle():
    (pool,) = replica(CARDS, 1, 1)
    with pytest.raises(DeviceError, match="cuIpcOpenMemHandle failed with CUDA_ERROR_INVALID_CONTEXT"):
        open_pool(pool.handle, WHOLE, BLOCK_SIZE)


def test_a_wrong_card_and_freed_memory_are_refused():
    (pool,) = replica(CARDS, 1, 1)
    pointer, shape = pool.array.data_ptr(), pool.array.shape
    with pytest.raises(DeviceError, match="INVALID_VALUE"):
        assert_holds([Pool("gpu:1", CardArray(1, pointer, shape))], noise(1))
    stale = [Pool("gpu:0", CardArray(0, pointer, shape))]
    assert_holds(stale, noise(1))
    del pool
    with pytest.raises(DeviceError, match="INVALID_VALUE"):
        assert_holds(stale, noise(1))


def test_a_pool_is_freed_only_after_another_process_has_closed_it(monkeypatch):
    monkeypatch.setattr(gpu, "_CLOSE_DEADLINE_S", 60)
    (pool,) = replica(CARDS, 1, 1)
    pointer, code = pool.array.data_ptr(), "pool = open_pool(handle, WHOLE, BLOCK_SIZE); print(1); input(); del pool"
    with other_process(code + "; print(2); input()", pool.handle) as (other, opened):
        assert opened
        with visiting(0), pytest.raises(DeviceError):
            call(driver.cuMemFree, pointer)

        def let_it_close(_):
            monkeypatch.undo()
            print(file=other.stdin, flush=True)
            assert other.stdout.readline() == "2\n"

        monkeypatch.setattr(gpu.time, "sleep", let_it_close)
        del pool
        assert pointer not in cuda_driver.allocations and other.poll() is None


def test_too_large_a_pool_and_a_missing_card_are_named():
    with pytest.raises(MemoryError, match="gpu:0 has no room for a pool of"):
        create_pool("gpu:0", "test", WHOLE, 10**9, BLOCK_SIZE)
    with pytest.raises(DeviceError, match="INVALID_DEVICE"):
        create_pool("gpu:2", "test", WHOLE, 1, BLOCK_SIZE)


def test_a_card_is_full_for_every_process_until_the_memory_comes_back():
    attempt = (
        "try: create_pool('gpu:1', 'test', WHOLE, 1, BLOCK_SIZE); print('made')\n"
        "except MemoryError as error: print(error)"
    )
    attempt = f"from cache_manager.pools import create_pool\n{attempt}"
    (pool,) = replica(CARDS, 1, 1)
    taken = card_memory.allocate(1, gpu.free_bytes("gpu:1"))
    with other_process(attempt, pool.handle) as (_, said):  # It cannot even make its context.
        assert "gpu:1 has no room" in said
    with pytest.raises(MemoryError):
        create_pool("gpu:1", "test", WHOLE, 1, BLOCK_SIZE)
    taken.release()
    assert create_pool("gpu:1", "test", WHOLE, 1, BLOCK_SIZE).handle


def test_the_host_pool_is_pinned_and_all_is_given_back():
    gc.collect()
    before = set(cuda_driver.allocations), len(os.listdir("/proc/self/fd"))
    pools, host = replica(CARDS, 2, 1), create_host_pool("gpu:1", "test", WHOLE, BLOCKS, BLOCK_SIZE)
    assert cuda_driver.pinned == {host.array.ctypes.data: host.array.nbytes}
    del pools, host
    assert not cuda_driver.pinned
    assert (set(cuda_driver.allocations), len(os.listdir("/proc/self/fd"))) == before


def test_neighbours_go_in_one_call_and_every_card_starts_before_any_is_awaited(monkeypatch):
    sources, targets, calls = replica(CARDS, 2, 1), replica(CARDS[::-1], 2, 2), []
    monkeypatch.setattr(gpu, "call", lambda function, *rest: calls.append(function.__name__) or call(function, *rest))
    copy_blocks(sources, targets, EVERY)
    work = [name for name in calls if name.startswith(("cuMemcpy", "cuStream"))]
    assert work == ["cuMemcpy3DPeerAsync"] * 2 + ["cuStreamSynchronize"] * 2
    assert cuda_driver.links == {(0, 1), (1, 0)}


def test_a_pool_wider_than_the_largest_pitch_is_copied(monkeypatch):
    monkeypatch.setattr(cuda_driver, "MAX_PITCH", 200)
    monkeypatch.setattr(gpu, "_max_pitch", gpu._max_pitch.__wrapped__)
    sources, targets = replica(CARDS, 1, 1), replica(CARDS, 2, 2)
    copy_blocks(sources, targets, PAIRS)
    assert_holds(targets, copied(noise(1), noise(2)))


def test_dlpack_describes_the_pool_and_keeps_it_alive():
    class Header(ctypes.Structure):
        _fields_ = [("data", ctypes.c_uint64), ("device", ctypes.c_int32 * 2), ("ndim", ctypes.c_int32)]
        _fields_ += [("dtype", ctypes.c_uint8 * 4), ("shape", ctypes.POINTER(ctypes.c_int64))]

    array = create_pool("gpu:1", "test", WHOLE, BLOCKS, BLOCK_SIZE).array
    pointer, capsule, alive = array.data_ptr(), array.__dlpack__(stream=1, max_version=(1, 2)), weakref.ref(array)
    del array
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    header = Header.from_address(get(capsule, b"dltensor"))
    assert (header.data, header.device[:], header.dtype[:]) == (pointer, [2, 1], [1, 8, 1, 0])
    assert header.shape[: header.ndim] == list(np.shape(noise(0)))
    assert alive()
    del capsule
    with visiting(1), pytest.raises(DeviceError):
        call(driver.cuIpcGetMemHandle, pointer)


@pytest.mark.parametrize("size", [2, (8 << 20), (21 << 20) + 6])
def test_the_loader_brings_every_byte_of_the_weights_to_its_card(size):
    weights = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    with visiting(1):
        target = int(call(driver.cuMemAlloc, size))
        WeightLoader(1, threads=3).copy(target, weights)
        assert (cuda_driver.allocations[target].bytes[:size] == weights).all()
        with pytest.raises(DeviceError, match="cuMemcpyHtoD"):
            WeightLoader(0, threads=3).copy(target, weights)
        call(driver.cuMemFree, target)
