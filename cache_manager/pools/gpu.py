"""KV memory on NVIDIA cards, shared by the driver's IPC handles."""

import ctypes
import fcntl
import functools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver

from cache_manager.pools import cpu
from cache_manager.pools.card_array import CardArray
from cache_manager.pools.driver import DriverError, call, context, enter, visiting
from cache_manager.pools.interface import Pool, Span, card_index, group_by_card, no_room
from ipc.memory import CardHandle, Memfd, opened

_HANDLE_BYTES = 64
_ALLOCATION_BYTES = 2 << 20  # A handle exposes whole pages of this size, so no two pools may share one.
_CLOSE_DEADLINE_S = 0.5  # within the shortest --hang-timeout
_OWNER_GONE = ("CUDA_ERROR_INVALID_HANDLE", "CUDA_ERROR_INVALID_VALUE", "CUDA_ERROR_MAP_FAILED")
_NO_NEW_PEER = ("CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", "CUDA_ERROR_TOO_MANY_PEERS")


def create(device: str, name: str, shape: tuple[int, ...]) -> Pool:
    """Each process that maps the pool holds a shared lock on `users`, which its death releases."""
    index, size, users = card_index(device), math.prod(shape), Memfd(f"users-{name}", 0)
    with _needing_room(device, size), visiting(index):
        pointer = call(driver.cuMemAlloc, math.ceil(size / _ALLOCATION_BYTES) * _ALLOCATION_BYTES)
        array = CardArray(index, int(pointer), shape)
        _when_dropped(array, index, _free, pointer, users)
        exported = call(driver.cuIpcGetMemHandle, pointer)
    ticket = [ctypes.string_at(exported.getPtr(), _HANDLE_BYTES), users.handle]
    return Pool(device, array, handle=CardHandle(device, size, ticket))


def create_host(device: str, name: str, shape: tuple[int, ...]) -> Pool:
    pool, index = cpu.create(device, name, shape), card_index(device)
    with _needing_room(f"the memory that {device} can pin", pool.array.nbytes), visiting(index):
        call(driver.cuMemHostRegister, pool.array.ctypes.data, pool.array.nbytes, driver.CU_MEMHOSTREGISTER_PORTABLE)
    _when_dropped(pool, index, call, driver.cuMemHostUnregister, pool.array.ctypes.data)
    return pool


def open_array(handle: CardHandle, shape: tuple[int, ...], writable: bool) -> CardArray:
    """The card stays current, for a runner's own calls. The driver has no read-only mappings."""
    index, exported = card_index(handle.device), driver.CUipcMemHandle()
    ipc_handle, users = handle.ticket
    ctypes.memmove(exported.getPtr(), ipc_handle, _HANDLE_BYTES)
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    with _needing_room(handle.device, handle.size), opened(users) as lock:
        enter(index)
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        try:
            pointer = call(driver.cuIpcOpenMemHandle, exported, flags)
        except DriverError as error:
            if error.status in _OWNER_GONE:
                raise FileNotFoundError(f"cannot open the pool on {handle.device}: {error}") from error
            raise
        blocks = handle.size // abs(math.prod(shape))  # `shape` has -1 for the blocks.
        array = CardArray(index, int(pointer), (*shape[:2], blocks, *shape[3:]))
        _when_dropped(array, index, _close, pointer, os.dup(lock))
    return array


def copy(spans: list[Span]) -> None:
    """Each card works through its own spans, on this thread's stream, while the other cards do the same."""
    stream = driver.CUstream(driver.CU_STREAM_PER_THREAD)
    by_card = {card_index(device): own for device, own in group_by_card(spans).items()}
    for index, own in by_card.items():
        with visiting(index):
            for span in own:
                for part in _within_pitch(span, _max_pitch(index)):
                    _start(part, stream)
    for index in by_card:
        with visiting(index):
            call(driver.cuStreamSynchronize, stream)


def free_bytes(device: str) -> int:
    with visiting(card_index(device)):
        return int(call(driver.cuMemGetInfo)[0])


largest_pool_bytes = free_bytes  # The driver maps scattered pages to one range.


@contextmanager
def _needing_room(place: str, size: int) -> Iterator[None]:
    """A first call on a card needs room for a context too. In a copy, the same status stays a DeviceError."""
    try:
        yield
    except DriverError as error:
        if error.status == "CUDA_ERROR_OUT_OF_MEMORY":
            raise no_room(place, size) from error
        raise


def _within_pitch(span: Span, max_pitch: int) -> Iterator[Span]:
    """A strided copy cannot step further than 2 GiB or so. Larger pools go a row at a time."""
    source, start, target, to, width, rows = span
    if max(source.pitch, target.pitch) <= max_pitch:
        yield span
        return
    for row in range(rows):
        for done in range(0, width, max_pitch):
            offsets = start + row * source.pitch + done, to + row * target.pitch + done
            yield Span(source, offsets[0], target, offsets[1], min(max_pitch, width - done), 1)


def _start(span: Span, stream: Any) -> None:
    """As a 3D copy of depth 1, because a 2D one within a card may refuse a pitch that the driver did not choose."""
    source, target = span.source, span.target
    if "cpu" in (source.device, target.device) or source.device == target.device:
        function, plan = driver.cuMemcpy3DAsync, driver.CUDA_MEMCPY3D()
    else:
        _link(target.array.index, source.array.index)
        function, plan = driver.cuMemcpy3DPeerAsync, driver.CUDA_MEMCPY3D_PEER()
        plan.srcContext, plan.dstContext = context(source.array.index), context(target.array.index)
    kinds = driver.CUmemorytype
    if source.device == "cpu":
        plan.srcMemoryType, plan.srcHost = kinds.CU_MEMORYTYPE_HOST, source.array.ctypes.data + span.source_offset
    else:
        plan.srcMemoryType, plan.srcDevice = kinds.CU_MEMORYTYPE_DEVICE, source.array.data_ptr() + span.source_offset
    if target.device == "cpu":
        plan.dstMemoryType, plan.dstHost = kinds.CU_MEMORYTYPE_HOST, target.array.ctypes.data + span.target_offset
    else:
        plan.dstMemoryType, plan.dstDevice = kinds.CU_MEMORYTYPE_DEVICE, target.array.data_ptr() + span.target_offset
    plan.srcPitch, plan.dstPitch = (source.pitch, target.pitch) if span.rows > 1 else (span.width, span.width)
    plan.Height = plan.srcHeight = plan.dstHeight = span.rows
    plan.WidthInBytes, plan.Depth = span.width, 1
    call(function, plan, stream)


@functools.cache
def _max_pitch(index: int) -> int:
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_PITCH
    return int(call(driver.cuDeviceGetAttribute, attribute, call(driver.cuDeviceGet, index)))


@functools.cache
def _link(current: int, other: int) -> None:
    """Copies between cards that are not linked still work: the driver passes them through the host."""
    if call(driver.cuDeviceCanAccessPeer, call(driver.cuDeviceGet, current), call(driver.cuDeviceGet, other)):
        try:
            call(driver.cuCtxEnablePeerAccess, context(other), 0)
        except DriverError as error:
            if error.status not in _NO_NEW_PEER:
                raise


def _free(pointer: Any, users: Memfd) -> None:
    """CUDA leaves it undefined to free what another process has mapped. That one is told to close at the same time."""
    deadline = time.monotonic() + _CLOSE_DEADLINE_S
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(users.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        time.sleep(0.001)
    call(driver.cuMemFree, pointer)


def _close(pointer: Any, lock: int) -> None:
    call(driver.cuIpcCloseMemHandle, pointer)
    os.close(lock)


def _when_dropped(owner: object, index: int, release: Callable[..., object], *arguments: object) -> None:
    def run() -> None:
        with visiting(index):
            release(*arguments)

    weakref.finalize(owner, run).atexit = False  # Other threads may outlast `atexit`.
