"""A strict double of the CUDA driver calls that pools and the weights' loader make. It runs no kernels.

It refuses a handle in its exporter or on another card, memory that was freed, a copy that leaves its allocation or
belongs to other cards, freeing what another process has mapped, and any call without a context. A copy happens only
when its stream is synchronised.
"""

import ctypes
import fcntl
import functools
import os
import threading
from uuid import UUID

import numpy as np
from cuda.bindings import driver

from tests.doubles import card_memory

MAX_PITCH = 2**31 - 1
allocations, pinned, links, retained = {}, {}, set(), set()
_started = threading.Event()
_calls = {}
_host_buffers = []


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.queued = [], {}


_thread = _Thread()


class _Refusal(Exception):
    pass


def install():
    for name, function in _calls.items():
        assert hasattr(driver, name), f"cuda-bindings has no {name}"
        setattr(driver, name, function)
    driver.cuDeviceGetUuid_v2 = cuDeviceGetUuid  # its name in CUDA 12


def _require(condition, status):
    if not condition:
        raise _Refusal(status)


def _call(results=0):
    def decorate(function):
        @functools.wraps(function)
        def checked(*arguments):
            try:
                _require(_started.is_set() or function.__name__ == "cuInit", "NOT_INITIALIZED")
                value = function(*arguments)
            except _Refusal as refusal:
                return (getattr(driver.CUresult, f"CUDA_ERROR_{refusal}"), *[None] * results)
            return (driver.CUresult.CUDA_SUCCESS, *(value if results > 1 else [value] * results))

        _calls[function.__name__] = checked
        return checked

    return decorate


def _card():
    _require(_thread.contexts, "INVALID_CONTEXT")
    _require(not card_memory.is_broken(), "ILLEGAL_ADDRESS")
    return _thread.contexts[-1]


def _card_of(context):
    _require(int(context) - 1 in retained, "INVALID_CONTEXT")
    return int(context) - 1


def _count():
    return int(os.environ["CARD_DOUBLE_COUNT"])


@_call()
def cuInit(flags):
    _require(flags == 0, "INVALID_VALUE")
    _started.set()


@_call(1)
def cuDeviceGetCount():
    return _count()


@_call(1)
def cuDeviceGet(ordinal):
    _require(0 <= ordinal < _count(), "INVALID_DEVICE")
    return driver.CUdevice(ordinal)


@_call(1)
def cuDeviceGetUuid(device):
    uuid, name = driver.CUuuid(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(device)]
    ctypes.memmove(uuid.getPtr(), UUID(name[4:]).bytes, 16)
    return uuid


@_call(1)
def cuDeviceGetAttribute(attribute, device):
    return {"CU_DEVICE_ATTRIBUTE_MAX_PITCH": MAX_PITCH}[attribute.name]


@_call(1)
def cuDevicePrimaryCtxRetain(device):
    is_full = card_memory.used_bytes(int(device)) >= card_memory.CARD_BYTES
    _require(int(device) in retained or not is_full, "OUT_OF_MEMORY")
    retained.add(int(device))
    return driver.CUcontext(int(device) + 1)


@_call()
def cuCtxSetCurrent(context):
    _thread.contexts[-1:] = [_card_of(context)]


@_call()
def cuCtxPushCurrent(context):
    _thread.contexts.append(_card_of(context))


@_call(1)
def cuCtxPopCurrent():
    _require(_thread.contexts, "INVALID_CONTEXT")
    return driver.CUcontext(_thread.contexts.pop() + 1)


@_call(1)
def cuDeviceCanAccessPeer(device, peer):
    return int(int(device) != int(peer))


@_call()
def cuCtxEnablePeerAccess(context, flags):
    link = _card(), _card_of(context)
    _require(link[0] != link[1] and flags == 0, "INVALID_VALUE")
    _require(link not in links, "PEER_ACCESS_ALREADY_ENABLED")
    links.add(link)


@_call(2)
def cuMemGetInfo():
    return card_memory.CARD_BYTES - card_memory.used_bytes(_card()), card_memory.CARD_BYTES


def _keep(allocation):
    allocations[allocation.address] = allocation
    return driver.CUdeviceptr(allocation.address)


def _base(pointer, is_imported):
    allocation, card = allocations.get(int(pointer)), _card()
    _require(allocation and (allocation.card, allocation.is_imported) == (card, is_imported), "INVALID_VALUE")
    return allocation


@_call(1)
def cuMemAlloc(size):
    _require(size > 0, "INVALID_VALUE")
    try:
        return _keep(card_memory.allocate(_card(), size))
    except MemoryError:
        raise _Refusal("OUT_OF_MEMORY") from None


@_call()
def cuMemFree(pointer):
    try:
        fcntl.flock(_base(pointer, False).fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _Refusal("UNKNOWN") from None
    allocations.pop(int(pointer)).release()


@_call(1)
def cuIpcGetMemHandle(pointer):
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), _base(pointer, False).handle(), 64)
    return handle


@_call(1)
def cuIpcOpenMemHandle(handle, flags):
    _require(flags == driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "INVALID_VALUE")
    try:
        allocation = card_memory.open_handle(ctypes.string_at(handle.getPtr(), 64), _card())
        fcntl.flock(allocation.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return _keep(allocation)
    except ProcessLookupError:
        raise _Refusal("INVALID_CONTEXT") from None
    except LookupError:
        raise _Refusal("INVALID_DEVICE") from None
    except OSError:
        raise _Refusal("INVALID_HANDLE") from None


@_call()
def cuIpcCloseMemHandle(pointer):
    fcntl.flock(_base(pointer, True).fd, fcntl.LOCK_UN)
    allocations.pop(int(pointer)).release()


@_call()
def cuMemHostRegister(pointer, size, flags):
    _card()
    _require(pointer not in pinned, "HOST_MEMORY_ALREADY_REGISTERED")
    pinned[pointer] = size


@_call(1)
def cuMemAllocHost(size):
    _card()
    _host_buffers.append(buffer := ctypes.create_string_buffer(size))
    pinned[ctypes.addressof(buffer)] = size
    return ctypes.addressof(buffer)


@_call()
def cuMemHostUnregister(pointer):
    _card()
    _require(pinned.pop(pointer, None), "HOST_MEMORY_NOT_REGISTERED")


def _side(plan, side, card):
    """A function that gives the rows, and refuses if they have been freed by then."""
    kind, pitch, height = (getattr(plan, side + name) for name in ("MemoryType", "Pitch", "Height"))
    _require(0 < plan.WidthInBytes <= pitch <= MAX_PITCH and 0 < plan.Height <= height, "INVALID_VALUE")
    size = (plan.Height - 1) * pitch + plan.WidthInBytes
    shape, strides = (plan.Height, plan.WidthInBytes), (pitch, 1)
    if kind == driver.CUmemorytype.CU_MEMORYTYPE_HOST:
        memory = (ctypes.c_uint8 * size).from_address(getattr(plan, side + "Host"))
        return lambda: np.ndarray(shape, np.uint8, memory, 0, strides)
    _require(kind == driver.CUmemorytype.CU_MEMORYTYPE_DEVICE, "INVALID_VALUE")
    address = int(getattr(plan, side + "Device"))
    base, offset = address >> 40 << 40, address % (1 << 40)
    _require(base in allocations and offset + size <= allocations[base].bytes.size, "INVALID_VALUE")
    _require(allocations[base].card == card, "INVALID_VALUE")

    def rows():
        _require(base in allocations, "ILLEGAL_ADDRESS")
        return np.ndarray(shape, np.uint8, allocations[base].bytes, offset, strides)

    return rows


def _queue(stream):
    _require(int(stream) == driver.CU_STREAM_PER_THREAD, "INVALID_HANDLE")
    return _thread.queued.setdefault(_card(), [])


@_call()
def cuMemcpy3DAsync(plan, stream):
    assert isinstance(plan, driver.CUDA_MEMCPY3D) and plan.Depth == 1
    _queue(stream).append((_side(plan, "src", _card()), _side(plan, "dst", _card())))


@_call()
def cuMemcpy3DPeerAsync(plan, stream):
    assert isinstance(plan, driver.CUDA_MEMCPY3D_PEER) and plan.Depth == 1
    _queue(stream).append(
        (_side(plan, "src", _card_of(plan.srcContext)), _side(plan, "dst", _card_of(plan.dstContext)))
    )


@_call()
def cuStreamSynchronize(stream):
    while queued := _queue(stream):
        source, target = queued.pop(0)
        target()[:] = source()


@_call()
def cuMemcpy(target, source, size):
    def memory(address):
        if any(start <= address <= start + length - size for start, length in pinned.items()):
            return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        _require(address in allocations and size <= allocations[address].bytes.size, "INVALID_VALUE")
        return allocations[address].bytes[:size]

    _card()
    memory(target)[:] = memory(source)


@_call()
def cuMemcpyHtoD(target, source, size):
    base, offset = target >> 40 << 40, target % (1 << 40)
    _require(base in allocations and offset + size <= allocations[base].bytes.size, "INVALID_VALUE")
    _require(allocations[base].card == _card() and size <= pinned.get(source, 0), "INVALID_VALUE")
    allocations[base].bytes[offset : offset + size] = np.frombuffer(ctypes.string_at(source, size), np.uint8)


@_call()
def cuCtxSynchronize():
    cuStreamSynchronize(driver.CU_STREAM_PER_THREAD)
