"""Rounds a matrix to 8 or 4 bits, with no calibration.

A group's result depends on its own values alone, and numpy adds them in one order on every CPU. So all ranks and hosts
compute with the same weights, however the matrix is divided.
"""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker.ops.bfloat16 import widen

VERSION = 1  # It is in the keys of stored blocks. Raise it with any change that gives other weights.
GROUP = 64
FINE_GROUP = 32  # for weights that have been rounded once already
_REFITS = 2
_TINY = np.float32(1e-30)
_SPARE_COLUMNS = 16
_own = threading.local()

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


def covering(inputs: range, total: int, group: int) -> range:
    """The whole groups that have these inputs."""
    return range(inputs.start - inputs.start % group, min(inputs.stop + -inputs.stop % group, total))


def quantize(values: NDArray[Any], bits: int, kept: range, group: int) -> Codes:
    """`values` has the whole groups that cover the `kept` inputs. Only the kept inputs are in the result."""
    rows, inputs = values.shape
    if inputs % group:
        values = np.pad(values, ((0, 0), (0, -inputs % group)))
    # With a group in each column, numpy's reductions run along whole rows, which is many times as fast.
    groups = values.size // group
    x, codes, products = _work_arrays(group, groups)
    x[:, :groups], x[:, groups:] = widen(values).reshape(groups, group).T, 0
    lowest, highest = np.minimum(x.min(0), 0), np.maximum(x.max(0), 0)
    scales = (highest - lowest) / (2**bits - 1) + _TINY
    zeros = _storable(-lowest / scales, bits)
    _round(x, scales, zeros, bits, codes)
    for _ in range(_REFITS if bits == 4 else 0):
        scales, zeros = _fit(x, codes, scales, bits, products)
        _round(x, scales, zeros, bits, codes)
    places = np.arange(len(kept)) + kept.start % group
    by_row = codes.astype(np.uint8)[:, :groups].T.reshape(rows, -1)[:, places[0] : places[-1] + 1]
    return Codes(by_row, scales[:groups].reshape(rows, -1), zeros[:groups].reshape(rows, -1), places // group)


def _work_arrays(group: int, groups: int) -> Floats:
    """Three of `[group, more than groups]`. Each thread keeps its own, as fresh pages would cost more than the work.

    The spare columns keep rows from lying a power of two apart, which caches take badly. And numpy would add up a lone
    column in another order.
    """
    size = 3 * group * (groups + _SPARE_COLUMNS)
    if len(getattr(_own, "memory", ())) < size:
        _own.memory = np.empty(size, np.float32)
    memory: Floats = _own.memory[:size]
    return memory.reshape(3, group, -1)


def _storable(zeros: Floats, bits: int) -> Floats:
    steps = 2 ** (8 - bits)
    storable: Floats = np.rint(zeros * steps).clip(0, 255) / steps
    return storable


def _round(x: Floats, scales: Floats, zeros: Floats, bits: int, codes: Floats) -> None:
    np.multiply(x, np.reciprocal(scales), out=codes)
    codes += zeros
    np.rint(codes, out=codes)
    codes.clip(0, 2**bits - 1, out=codes)


def _fit(x: Floats, codes: Floats, scales: Floats, bits: int, products: Floats) -> tuple[Floats, Floats]:
    """The scales and zeros with the least squared error for these codes. A group of equal codes keeps its scale."""
    group = len(x)
    code_sum, mean = codes.sum(0), x.sum(0) / group
    spread = np.multiply(codes, codes, out=products).sum(0) - code_sum * code_sum / group
    together = np.multiply(codes, x, out=products).sum(0) - code_sum * mean
    scales = np.where((spread > 0) & (together > 0), together / np.maximum(spread, 0.5) + _TINY, scales)
    return scales, _storable(code_sum / group - mean / scales, bits)
