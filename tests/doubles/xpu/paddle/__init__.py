"""A strict double of the calls that the XPU pool makes to Paddle.

It refuses a handle in its exporter or on another card, memory that was freed, and a copy started on a card that has
no part in it. As in Paddle, only an op makes the default card the thread's current one, and a handle names the
current card. A copy to or from pinned memory, or between cards, happens only when its card is synchronised.
Memory is reported by the management library's index, whatever XPU_VISIBLE_DEVICES says.
"""

import math
import os
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np

from tests.doubles import card_memory

_UINT8 = 2
_default = SimpleNamespace(card=0)
_queued = {}
_allocations = {}  # As in Paddle, one that no tensor uses any more is kept until the cache is emptied.


class _Thread(threading.local):
    card = 0


_thread = _Thread()


def _index(device):
    kind, _, index = device.partition(":")
    if kind != "xpu" or not 0 <= int(index) < int(os.environ["CARD_DOUBLE_COUNT"]):
        raise ValueError(f"there is no device {device}")
    if card_memory.is_broken():
        raise OSError("(External) XPU Runtime Error: kernel exception")
    return int(index)


def _number(card):
    return int(os.environ.get("XPU_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")[card])


class DenseTensor:
    def __init__(self, memory=None, dims=(), place=None, holder=None):
        self.memory, self.dims, self.place, self.holder = memory, list(dims), place, holder

    def _share_data_with(self, other):
        vars(self).update(vars(other))

    def _clear(self):
        self.memory = self.holder = None

    def _set_dims(self, dims):
        self.dims = list(dims)

    def _slice(self, begin, end):
        if not 0 <= begin < end <= self.dims[0]:
            raise IndexError("the slice is out of range")
        row = math.prod(self.dims[1:])
        return DenseTensor(self.memory[begin * row : end * row], [end - begin, *self.dims[1:]], self.place, self.holder)

    def _share_xpu(self):
        if not isinstance(self.place, int):
            raise ValueError("the tensor is not on XPU")
        return self.holder.handle(), 0, self.memory.size, _UINT8, self.dims, [], _thread.card

    @staticmethod
    def _new_shared_xpu(ticket):
        if not isinstance(ticket, tuple) or len(ticket) != 7 or max(ticket[4]) >= 2**31:
            raise RuntimeError("invalid meta info")
        handle, offset, size, _, dims, _, card = ticket
        allocation = card_memory.open_handle(handle, _number(_thread.card))
        return DenseTensor(allocation.bytes[offset : offset + size], dims, card, allocation)


class Tensor:
    def __init__(self, *, value=None, place=None, zero_copy=False):
        self._dense = DenseTensor()
        if value is not None:
            assert value.flags.c_contiguous and value.dtype == np.uint8
            self._dense = DenseTensor((value if zero_copy else value.copy()).reshape(-1), value.shape, place)

    @property
    def shape(self):
        return list(self._dense.dims)

    def get_tensor(self):
        return self._dense

    def data_ptr(self):
        return self._dense.memory.ctypes.data

    def pin_memory(self):
        return Tensor(value=self._dense.memory.reshape(self.shape), place="pinned")

    def copy_(self, other, blocking):
        source, target = other._dense, self._dense
        if _thread.card != (target.place if isinstance(target.place, int) else source.place):
            raise OSError("(External) the current card has no part in this copy")
        if source.dims != target.dims:
            target.memory = np.empty_like(source.memory)
        if blocking or "cpu" in (source.place, target.place):
            target.memory[:] = source.memory
        else:
            _queued.setdefault(_thread.card, []).append((source.memory, target.memory))


def empty(shape, dtype):
    assert dtype == "uint8"
    _thread.card, size = _default.card, math.prod(shape)
    tensor, allocation = Tensor(), card_memory.allocate(_number(_thread.card), size)
    tensor._dense = DenseTensor(allocation.bytes, shape, _thread.card, allocation)
    if size > 1:
        _allocations[allocation] = weakref.ref(tensor._dense)
    return tensor


def _set_device(name):
    _default.card = _index(name)


def _synchronize(name):
    for source, target in _queued.pop(_index(name), []):
        target[:] = source


def _empty_cache():
    for allocation, user in list(_allocations.items()):
        if user() is None or user().holder is None:
            _allocations.pop(allocation, None)


def _memory_used(index):
    return card_memory.used_bytes(int(os.environ.get("XPUML_DOUBLE", "01234567")[index]))


base = SimpleNamespace(
    core=SimpleNamespace(
        DenseTensor=DenseTensor,
        CPUPlace=lambda: "cpu",
        eager=SimpleNamespace(Tensor=Tensor),
        get_xpu_device_total_memory=lambda physical: card_memory.CARD_BYTES,
        get_xpu_device_used_memory=_memory_used,
        get_xpu_device_version=lambda number: SimpleNamespace(name="Double"),
        get_xpu_device_utilization_rate=lambda index: 0,
    )
)
sys.modules.update({"paddle.base": base, "paddle.base.core": base.core})
device = SimpleNamespace(
    set_device=_set_device,
    synchronize=_synchronize,
    xpu=SimpleNamespace(empty_cache=_empty_cache),
)
