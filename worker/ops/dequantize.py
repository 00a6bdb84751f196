"""Quantized matrices in Paddle's own ops: each use widens a band of rows at a time, and keeps none."""

from collections.abc import Iterator

import paddle
from paddle import Tensor

from worker.ops.interface import Linear
from worker.ops.layout import PANEL
from worker.ops.quantized import Quantized

BAND_WEIGHTS = 1 << 23
SCRATCH_BYTES = 4 * 4 * BAND_WEIGHTS  # An expression keeps up to four float32 temporaries alive.


def in_columns(x: Tensor, linear: Linear, form: Quantized) -> Tensor:
    """The rows of x as the matrix's columns take them."""
    if linear.order is not None:
        zeros = paddle.zeros([x.shape[0], 1], x.dtype)
        return paddle.gather(paddle.concat([zeros, x], 1), linear.order + 1, axis=1)
    if form.columns > linear.inputs:
        return paddle.concat([x, paddle.zeros([x.shape[0], form.columns - linear.inputs], x.dtype)], 1)
    return x


def bands(linear: Linear, form: Quantized) -> Iterator[Tensor]:
    """`[rows, columns]` in float32. The last may end in padding."""
    panels, height = _panels(linear, form), max(BAND_WEIGHTS // (PANEL * form.columns), 1)
    for first in range(0, panels.shape[0], height):
        yield _widen(panels[first : first + height], form)


def some_rows(linear: Linear, form: Quantized, ids: Tensor) -> Tensor:
    """`[len(ids), inputs]` in float32, of a matrix with no order."""
    panels, parts = _panels(linear, form), []
    height = max(BAND_WEIGHTS // (PANEL * form.columns), 1)
    for first in range(0, ids.shape[0], height):
        some = ids[first : first + height]
        widened = _widen(paddle.gather(panels, some // PANEL), form)
        parts.append(paddle.gather(widened, paddle.arange(some.shape[0], dtype="int32") * PANEL + some % PANEL))
    return paddle.concat(parts)[:, : linear.inputs]


def _panels(linear: Linear, form: Quantized) -> Tensor:
    return linear.weight.reshape([-1, form.groups, 1 + form.lines, PANEL, 4])


def _widen(panels: Tensor, form: Quantized) -> Tensor:
    headers, codes = panels[:, :, :1], panels[:, :, 1:].astype("float32")
    zeros = headers[..., :1].astype("float32") * form.zero_unit
    scales = paddle.concat([paddle.zeros_like(headers[..., :1]), headers[..., 1:]], -1).view("float32")
    if form.bits == 4:
        high = paddle.floor(codes / 16)
        codes = paddle.concat([codes - 16 * high, high], -1)
    weights: Tensor = ((codes - zeros) * scales).transpose([0, 3, 1, 2, 4])
    return weights.reshape([-1, form.columns])
