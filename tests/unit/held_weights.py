"""The weights that a replica's ranks hold, put together again as the checkpoint has them."""

import numpy as np

from worker.models.decoder_plan import decoder_plan
from worker.models.plan import Matrices
from worker.models.spec import describe
from worker.ops import dequantize
from worker.ops.layout import PANEL


def quantized_weights(replica):
    """By module, and by expert where one tensor has them all. What no rank holds is NaN."""
    whole = {}
    for rank, runner in enumerate(replica.runners):
        for name, entry in decoder_plan(describe(replica.config), rank, len(replica.runners)).items():
            if isinstance(entry, Matrices) and entry.quantized:
                for pieces, matrix in zip(entry.stack, _matrices(runner._stored.linears[name], entry), strict=True):
                    for piece in pieces:
                        rows, matrix = np.split(matrix, [len(piece.outputs)])
                        saved = whole.setdefault((piece.module, piece.stacked), np.full(piece.shape, np.nan))
                        saved[piece.rows(), piece.inputs.start : piece.inputs.stop] = rows
    return whole


def _matrices(linear, entry):
    form, count = entry.quantized, len(entry.stack)
    for index, weight in enumerate(linear.weight.view("int32").reshape([count, -1])):
        columns = dequantize._widen(weight.reshape([-1, form.groups, 1 + form.lines, PANEL, 1]), form).numpy()
        order = linear.order.numpy().reshape(count, -1)[index] if form.has_order else np.arange(form.columns)
        yield columns[:, np.argsort(order)[np.count_nonzero(order < 0) :][: linear.inputs]]
