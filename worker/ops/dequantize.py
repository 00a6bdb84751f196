"""Quantized matrices in Paddle's own ops: each use widens a band of rows at a time, and keeps none.

An XPU can cast bytes, but not gather or fill them, and has no bitwise ops for integers. So the words are moved as
int32, and taken apart as floats.
"""

import paddle
from paddle import Tensor

from worker.ops.interface import Linear
from worker.ops.layout import PANEL
from worker.ops.paged import gather
from worker.ops.quantized import Quantized

BAND_WEIGHTS = 1 << 23
SCRATCH_BYTES = 5 * 4 * BAND_WEIGHTS  # An expression keeps up to four float32 temporaries alive, and the last band.


def product(x: Tensor, linear: Linear) -> Tensor:
    """In the dtype of `x`, and without the bias."""
    form, panels = _panels(linear)
    x, height = _in_columns(x, linear, form), _band_panels(form)
    bands = (_widen(panels[first : first + height], form) for first in range(0, panels.shape[0], height))
    parts = [x.matmul(band.astype(x.dtype), transpose_y=True) for band in bands]
    return paddle.concat(parts, 1)[:, : linear.outputs].contiguous()


def some_rows(linear: Linear, ids: Tensor) -> Tensor:
    """`[len(ids), inputs]` in float32, of a matrix with no order."""
    (form, panels), parts = _panels(linear), []
    height = _band_panels(form)
    for first in range(0, ids.shape[0], height):
        some = ids[first : first + height]
        widened = _widen(paddle.gather(panels, some // PANEL), form)
        parts.append(paddle.gather(widened, paddle.arange(some.shape[0], dtype="int32") * PANEL + some % PANEL))
    return paddle.concat(parts)[:, : linear.inputs]


def _panels(linear: Linear) -> tuple[Quantized, Tensor]:
    form = linear.quantized
    assert form is not None
    return form, linear.weight.reshape([-1, form.groups, 1 + form.lines, PANEL, 1])


def _band_panels(form: Quantized) -> int:
    return max(BAND_WEIGHTS // (PANEL * form.columns), 1)


def _in_columns(x: Tensor, linear: Linear, form: Quantized) -> Tensor:
    """The rows of x as the matrix's columns take them."""
    if linear.order is not None:
        return gather(paddle.concat([paddle.zeros([x.shape[0], 1], x.dtype), x], 1), linear.order + 1, axis=1)
    if form.columns > linear.inputs:
        return paddle.concat([x, paddle.zeros([x.shape[0], form.columns - linear.inputs], x.dtype)], 1)
    return x


def _widen(panels: Tensor, form: Quantized) -> Tensor:
    """`[rows, columns]` in float32."""
    headers = panels[:, :, :1].contiguous()
    zeros = _bytes(headers)[..., :1]
    scales = (headers - zeros.astype("int32")).view("float32")
    codes = _bytes(panels[:, :, 1:].contiguous())
    if form.bits == 4:
        codes = _halves(codes)
    weights: Tensor = ((codes - zeros * form.zero_unit) * scales).transpose([0, 3, 1, 2, 4])
    return weights.reshape([-1, form.columns])


def _bytes(words: Tensor) -> Tensor:
    return words.view("uint8").astype("float32")


def _halves(values: Tensor) -> Tensor:
    high = paddle.floor(values * (1 / 16))
    return paddle.concat([values - high * 16, high], -1)
