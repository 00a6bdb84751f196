"""KV memory on Kunlunxin cards, as Paddle tensors. It copies flat slices, which needs no kernel for bytes."""

import bisect
import math
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from cache_manager.pools.interface import DeviceError, Pool, Span, card_index, group_by_card, no_room
from cache_manager.pools.xpuml import management_index
from ipc.memory import CardHandle

core: Any = paddle.base.core
_TRIAL_STEP_BYTES = 64 << 20
_lock = threading.Lock()  # Paddle's default device is shared by all threads.


@contextmanager
def _on(device: str, if_full: MemoryError | None = None) -> Iterator[None]:
    """Paddle reports a card's faults as OSError, RuntimeError or others, none of which may pass for a miss."""
    try:
        with _lock:
            paddle.device.set_device(device)
            paddle.empty([1], "uint8")  # Handles and copies use the thread's current card, which only an op sets.
            yield
    except Exception as error:
        if if_full and isinstance(error, MemoryError):
            raise if_full from error
        raise DeviceError(f"{device} failed: {error}") from error


class _Owner:
    """Paddle would keep a dropped pool's memory for this process, and another role could not have the card."""

    def __init__(self, tensor: Any) -> None:
        weakref.finalize(self, self._give_back, tensor).atexit = False

    @staticmethod
    def _give_back(tensor: Any) -> None:
        tensor.get_tensor()._clear()
        paddle.device.xpu.empty_cache()


def create(device: str, name: str, shape: tuple[int, ...]) -> Pool:
    with _on(device, no_room(device, math.prod(shape))):
        tensor = paddle.empty(list(shape), "uint8")
        ticket = list(tensor.get_tensor()._share_xpu())
    return Pool(device, tensor, handle=CardHandle(device, math.prod(shape), ticket), keeps=_Owner(tensor))


def create_host(device: str, name: str, shape: tuple[int, ...]) -> Pool:
    """Paddle cannot pin a memfd. No other process maps the host pool, so it need not be one."""
    with _on(device, no_room(f"the memory that {device} can pin", math.prod(shape))):
        return Pool("cpu", _borrow(np.zeros(shape, np.uint8)).pin_memory())


def open_array(handle: CardHandle, shape: tuple[int, ...], writable: bool) -> Any:
    with _on(handle.device, no_room(handle.device, handle.size)):
        try:
            return _wrap(core.DenseTensor._new_shared_xpu(tuple(handle.ticket)))
        except Exception as error:  # Paddle does not tell a dead owner from a broken card. The next op will.
            reason = str(error)
    raise FileNotFoundError(f"cannot open the pool on {handle.device}: {reason}")


def copy(spans: list[Span]) -> None:
    by_card = group_by_card(spans)
    for device, own in by_card.items():
        with _on(device):
            flat = {pool: _flatten(pool.array) for pool in {end for span in own for end in (span.source, span.target)}}
            for source, source_offset, target, target_offset, width, rows in own:
                for row in range(rows):
                    start, to = source_offset + row * source.pitch, target_offset + row * target.pitch
                    _start(flat[source]._slice(start, start + width), flat[target]._slice(to, to + width))
    for device in by_card:
        with _on(device):
            paddle.device.synchronize(device)


def free_bytes(device: str) -> int:
    """These figures come from the management library, which counts all cards and not only the visible ones."""
    index, visible = card_index(device), os.environ.get("XPU_VISIBLE_DEVICES")
    managed = management_index(int(visible.split(",")[index]) if visible else index)
    with _on(device):
        return int(core.get_xpu_device_total_memory(managed) - core.get_xpu_device_used_memory(managed))


def largest_pool_bytes(device: str) -> int:
    """The runtime cannot join free fragments, and does not tell their sizes. Only trying does."""

    def is_too_large(size: int) -> bool:
        try:
            paddle.empty([size], "uint8")
        except MemoryError:
            return True
        paddle.device.xpu.empty_cache()
        return False

    sizes = range(_TRIAL_STEP_BYTES, free_bytes(device), _TRIAL_STEP_BYTES)
    with _on(device):
        return _TRIAL_STEP_BYTES * bisect.bisect_left(sizes, True, key=is_too_large)


def _start(source: Any, target: Any) -> None:
    """They are slices of DenseTensors, because `Tensor._slice` would move a slice to the default device."""
    tensor = _wrap(target)
    pointer = tensor.data_ptr()
    tensor.copy_(_wrap(source), False)
    if tensor.data_ptr() != pointer:
        raise RuntimeError("this build of Paddle copied to new memory, and not into the pool")


def _borrow(array: NDArray[np.uint8]) -> Any:
    return core.eager.Tensor(value=array, place=core.CPUPlace(), zero_copy=True)


def _wrap(dense: Any) -> Any:
    tensor = core.eager.Tensor()
    tensor.get_tensor()._share_data_with(dense)
    return tensor


def _flatten(array: Any) -> Any:
    tensor = _borrow(array.reshape(-1)) if isinstance(array, np.ndarray) else array
    dense = core.DenseTensor()
    dense._share_data_with(tensor.get_tensor())
    dense._set_dims([math.prod(array.shape)])
    return dense
