"""Writes a rank's tensors from the checkpoint into memory. This needs no Paddle.

A matrix is written in bands of rows, on all the worker's threads. So beside the result, loading holds only a band's
work for each thread.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipc.errors import Refused
from ipc.sizes import readable
from worker.models import quantizer
from worker.models.checkpoint import Checkpoint
from worker.models.plan import Matrices, Piece, Plan, Vector, lay_out
from worker.models.published import Indices, PublishedTensors
from worker.models.quantizer import Codes
from worker.models.schemes import Quantization
from worker.ops.bfloat16 import widen
from worker.ops.interface import Ops
from worker.ops.layout import padded_outputs
from worker.ops.quantized import Quantized
from worker.runner import RunnerContext

log = logging.getLogger(__name__)

BAND_WEIGHTS = 1 << 19
REPORT_EVERY_S = 5.0

Memory = NDArray[np.uint8]
Band = list[tuple[Piece, Indices]]  # the pieces that it crosses, each with its rows of the checkpoint


def fill(plan: Plan, quantization: Quantization | None, ops: Ops, context: RunnerContext, memory: Memory) -> None:
    places, _ = lay_out(plan, ops.matrix_bytes)
    writer, progress = _Writer(Checkpoint(context.model_path), quantization, ops), _Progress(len(memory), context)
    with writer.checkpoint, ThreadPoolExecutor(context.threads, "loading") as threads:
        for name, entry in plan.items():
            for written in threads.map(lambda task: task(), writer.tasks(entry, memory[places[name]])):
                progress.add(written)


class _Progress:
    def __init__(self, total_bytes: int, context: RunnerContext) -> None:
        self._total, self._done, self._note = total_bytes, 0, context.progress
        self._began = self._reported = time.monotonic()

    def add(self, written_bytes: int) -> None:
        self._note()
        self._done += written_bytes
        if (now := time.monotonic()) - self._reported >= REPORT_EVERY_S:
            self._reported, share = now, self._done / self._total
            left_s = (now - self._began) * (1 / share - 1)
            log.info("loaded %.0f%% of %s of weights; about %.0f s to go", 100 * share, readable(self._total), left_s)


class _Writer:
    """Each of its tasks returns the bytes that it wrote."""

    def __init__(self, checkpoint: Checkpoint, quantization: Quantization | None, ops: Ops) -> None:
        self.checkpoint, self._ops = checkpoint, ops
        self._source = partial(PublishedTensors, checkpoint, quantization=quantization)

    def tasks(self, entry: Vector | Matrices, memory: Memory) -> Iterable[Callable[[], int]]:
        if isinstance(entry, Vector):
            return [partial(self._vector, entry, memory)]
        return self._matrix_tasks(entry, memory)

    def _vector(self, vector: Vector, memory: Memory) -> int:
        parts = [widen(self._source(piece).floats(piece.rows(), piece.inputs)).ravel() for piece in vector.pieces]
        memory.view(np.float32)[:] = (np.concatenate(parts) + vector.shift) * vector.scale
        return len(memory)

    def _matrix_tasks(self, matrices: Matrices, memory: Memory) -> Iterator[Callable[[], int]]:
        (outputs, inputs), count = matrices.shape, len(matrices.stack)
        size = partial(matrices.rows_bytes, matrix_bytes=self._ops.matrix_bytes)
        weights, orders = (part.reshape(count, -1) for part in np.split(memory, [count * size(outputs)]))
        height = padded_outputs(math.ceil(BAND_WEIGHTS / inputs))
        for index, pieces in enumerate(matrices.stack):
            write, whole = self._band_writer(matrices, index, orders[index]), [(each, each.rows()) for each in pieces]
            for first in range(0, outputs, height):
                end = min(first + height, outputs)
                yield partial(write, _band(whole, first, end), weights[index, size(first) : size(end)])

    def _band_writer(self, matrices: Matrices, index: int, order_memory: Memory) -> Callable[[Band, Memory], int]:
        """For one matrix of the stack. This writes its order, if it has one."""
        if not (form := matrices.quantized):
            return self._unquantized
        if matrices.leaders:
            leader = matrices.leaders[index]
            groups, read = self._source(leader).groups(leader.inputs), partial(self._keep_codes, leader)
        else:
            groups = np.array(matrices.stack[index][0].inputs) // matrices.group
            read = partial(self._quantize, form.bits, matrices.group)
        order = _column_order(groups, form)
        if form.has_order:
            order_memory.view(np.int32)[:] = order
        return partial(self._quantized, form, order, read)

    def _unquantized(self, band: Band, memory: Memory) -> int:
        self._ops.write_matrix(_stack([self._source(piece).floats(rows, piece.inputs) for piece, rows in band]), memory)
        return len(memory)

    def _quantized(
        self,
        form: Quantized,
        order: NDArray[np.int32],
        read: Callable[[Piece, Indices], Codes],
        band: Band,
        memory: Memory,
    ) -> int:
        parts = [_arrange(read(piece, rows), form, order) for piece, rows in band]
        codes, scales, zeros = (np.concatenate(each) for each in zip(*parts, strict=True))
        form.write(codes, scales, zeros, memory)
        return len(memory)

    def _keep_codes(self, leader: Piece, piece: Piece, rows: Indices) -> Codes:
        codes = self._source(piece).codes(rows, piece.inputs)
        if piece != leader and not np.array_equal(codes.groups, self._source(leader).groups(piece.inputs)):
            raise Refused(
                f"{piece.module} and {leader.module} take the same inputs but group them in different orders, which is "
                "not implemented: serve a checkpoint that was quantized without desc_act or actorder."
            )
        return codes

    def _quantize(self, bits: int, group: int, piece: Piece, rows: Indices) -> Codes:
        values = self._source(piece).floats(rows, quantizer.covering(piece.inputs, piece.shape[1], group))
        with np.errstate(all="ignore"):  # Such values show in the scales.
            codes = quantizer.quantize(values, bits, piece.inputs, group)
        if not np.isfinite(codes.scales).all():
            raise Refused(f"The tensor {piece.name} has values that are not finite: download the checkpoint again.")
        return codes


def _band(whole: Band, first: int, end: int) -> Band:
    band = []
    for piece, rows in whole:
        if first < len(rows) and end > 0:
            band.append((piece, rows[max(first, 0) : end]))
        first, end = first - len(rows), end - len(rows)
    return band


def _column_order(groups: Indices, form: Quantized) -> NDArray[np.int32]:
    """Put each group's inputs together, and pad them to whole groups of the format."""
    _, counts = np.unique(groups, return_counts=True)
    padding = -counts % form.group
    order = np.full(form.columns, -1, np.int32)
    order[np.arange(len(groups)) + (padding.cumsum() - padding).repeat(counts)] = np.argsort(groups, kind="stable")
    return order


def _arrange(part: Codes, form: Quantized, order: NDArray[np.int32]) -> tuple[NDArray[Any], ...]:
    """A column without an input meets only zeros, so its code can be any."""
    inputs, groups = part.codes.shape[1], part.groups[order[:: form.group]]
    codes = part.codes.take(order, axis=1) if form.has_order or inputs < form.columns else part.codes
    return codes, part.scales.take(groups, axis=1), part.zeros.take(groups, axis=1)


def _stack(parts: list[NDArray[Any]]) -> NDArray[Any]:
    if len({part.dtype for part in parts}) > 1:  # Numpy would take bfloat16's bits for integers.
        parts = [widen(part) for part in parts]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]
