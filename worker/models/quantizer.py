"""Rounds a matrix to 8 or 4 bits, with no calibration.

A group's result depends on its own values alone, and numpy adds them in one order on every CPU. So all ranks and hosts
compute with the same weights, however the matrix is divided.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker.ops.bfloat16 import widen

VERSION = 1  # It is in the keys of stored blocks. Raise it with any change that gives other weights.
GROUP = 64
_REFITS = 2
_TINY = np.float32(1e-30)

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Codes:
    """Some of a matrix's rows and inputs. A weight is `(code - zero) * scale`, with those of its input's group."""

    codes: NDArray[np.uint8]  # [rows, inputs]
    scales: Floats  # [rows, groups]
    zeros: Floats  # [rows, groups]
    groups: NDArray[np.int64]  # [inputs]

    def weights(self) -> Floats:
        return (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups]


def covering(inputs: range, total: int) -> range:
    """The whole groups that have these inputs."""
    return range(inputs.start - inputs.start % GROUP, min(inputs.stop + -inputs.stop % GROUP, total))


def quantize(values: NDArray[Any], bits: int, kept: range) -> Codes:
    """`values` has the inputs that cover the `kept` ones, which alone are in the result."""
    rows, inputs = values.shape
    if inputs % GROUP:
        values = np.pad(values, ((0, 0), (0, -inputs % GROUP)))
    # With a group in each column, numpy's reductions run along whole rows, which is many times as fast.
    x = widen(np.ascontiguousarray(values.reshape(-1, GROUP).T))
    top = 2**bits - 1
    lowest, highest = np.minimum(x.min(0), 0), np.maximum(x.max(0), 0)
    scales = (highest - lowest) / top + _TINY
    zeros = _storable(-lowest / scales, bits)
    codes = _nearest(x, scales, zeros, top)
    for _ in range(_REFITS if bits == 4 else 0):
        scales, zeros = _fit(x, codes, scales, bits)
        codes = _nearest(x, scales, zeros, top)
    places = np.arange(len(kept)) + kept.start % GROUP
    by_row = np.ascontiguousarray(codes.astype(np.uint8).T).reshape(rows, -1)[:, places[0] : places[-1] + 1]
    return Codes(by_row, scales.reshape(rows, -1), zeros.reshape(rows, -1), places // GROUP)


def _storable(zeros: Floats, bits: int) -> Floats:
    steps = 2 ** (8 - bits)
    storable: Floats = np.rint(zeros * steps).clip(0, 255) / steps
    return storable


def _nearest(x: Floats, scales: Floats, zeros: Floats, top: int) -> Floats:
    codes: Floats = x * np.reciprocal(scales)
    codes += zeros
    return np.rint(codes, out=codes).clip(0, top, out=codes)


def _fit(x: Floats, codes: Floats, scales: Floats, bits: int) -> tuple[Floats, Floats]:
    """The scales and zeros with the least squared error for these codes. A group of equal codes keeps its scale."""
    mean_code, mean = codes.sum(0) / GROUP, x.sum(0) / GROUP
    centred = codes - mean_code
    spread, together = (centred * centred).sum(0), (centred * x).sum(0)
    scales = np.where(spread > 0, together / (spread + _TINY) + _TINY, scales)
    return scales, _storable(mean_code - mean / scales, bits)
