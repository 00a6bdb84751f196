"""How arrays, weights and the pool become tensors on the current device."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from worker.ops.interface import LayerCache

_current_place: Any = paddle.framework._current_expected_place  # type: ignore[attr-defined]
_empty: Any = paddle._C_ops.empty  # `paddle.empty` takes six times as long.


def upload(array: NDArray[Any]) -> Tensor:
    """A copy, in which uint16 becomes bfloat16. On a card it waits, so a step does all its uploads before its ops.

    In Paddle 3.3, `to_tensor` and `from_dlpack` each leak about 100 bytes a call, and this does not.
    """
    return overwrite(_empty([0], paddle.uint8, _current_place()), array)  # It takes the array's shape and dtype.


def overwrite(tensor: Tensor, array: NDArray[Any]) -> Tensor:
    """The tensor keeps its memory, if that is large enough."""
    tensor.get_tensor().set(array, _current_place())
    return tensor


def place_weights(array: NDArray[Any]) -> Tensor:
    """On the CPU, the array's own memory."""
    return paddle.from_dlpack(array) if isinstance(_current_place(), paddle.CPUPlace) else upload(array)


def layer_caches(pool: Any) -> list[LayerCache]:
    """Views of a pool of bytes, which is on the current device."""
    whole = pool if isinstance(pool, Tensor) else paddle.from_dlpack(pool)
    layers = whole.view("bfloat16")
    caches = [LayerCache(layers[index][0], layers[index][1]) for index in range(pool.shape[0])]
    start = pool.ctypes.data if isinstance(pool, np.ndarray) else pool.data_ptr()
    if caches[0].keys.data_ptr() != start:  # KV would go where the cache manager never looks.
        raise RuntimeError("Paddle copied the pool instead of viewing it: FLAGS_use_stride_kernel must not be 0")
    return caches
