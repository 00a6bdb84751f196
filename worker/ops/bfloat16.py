"""Numpy has no bfloat16, so an array of uint16 stands for one, as it does in Paddle."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

NAN = 0x7FC0


def widen(values: NDArray[Any]) -> NDArray[np.float32]:
    """From bfloat16 or any float."""
    if values.dtype == np.uint16:
        bits: NDArray[np.uint32] = np.left_shift(values, 16, dtype=np.uint32)
        return bits.view(np.float32)
    return values.astype(np.float32, copy=False)


def narrow(values: NDArray[Any]) -> NDArray[np.uint16]:
    """From bfloat16 or any float: to nearest, ties to even."""
    if values.dtype == np.uint16:
        return values
    bits = widen(values).view(np.uint32)
    rounded = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
    rounded[np.isnan(values)] = NAN
    return rounded
