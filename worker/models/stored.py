"""A rank's tensors in the host's shared memory: which slices of the checkpoint they are, and where each lies."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from worker.models.checkpoint import Checkpoint
from worker.ops.bfloat16 import widen
from worker.ops.interface import Linear, Ops
from worker.ops.upload import place_weights
from worker.runner import RunnerContext

ALIGNMENT = 64  # a cache line


@dataclass(frozen=True)
class Piece:
    """A rank's part of one tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]  # in the checkpoint
    kept: tuple[range, ...]  # along each axis
    interleaved_head_dim: int = 0  # If set, reorder each head's rows so that rope pairs its halves, as the ops do.

    @classmethod
    def whole(cls, name: str, *shape: int) -> "Piece":
        return cls(name, shape, tuple(map(range, shape)))

    def bias(self) -> "Piece":
        """The same outputs' part of this weight's bias."""
        return Piece(
            self.name.removesuffix("weight") + "bias", self.shape[:1], self.kept[:1], self.interleaved_head_dim
        )

    def read(self, checkpoint: Checkpoint) -> NDArray[Any]:
        values = checkpoint.read(self.name, self.shape)[tuple(slice(kept.start, kept.stop) for kept in self.kept)]
        if self.interleaved_head_dim:
            pairs = values.reshape(-1, self.interleaved_head_dim // 2, 2, *values.shape[1:])
            return pairs.swapaxes(1, 2).reshape(values.shape)
        return values


Plan = dict[str, list[Piece]]
"""Each tensor of a rank is its pieces, one below another. With more than one axis it is a matrix, whose inputs are all
the axes but the first, and whose bias is the tensor `NAME.bias`, if there is one."""


@dataclass(frozen=True)
class Stored:
    vectors: dict[str, Tensor]
    linears: dict[str, Linear]


def with_bias(name: str, *pieces: Piece) -> Plan:
    return {name: list(pieces), f"{name}.bias": [piece.bias() for piece in pieces]}


def map_plan(plan: Plan, ops: Ops, context: RunnerContext) -> Stored:
    """Only the first worker on a host to ask for the tensors opens the checkpoint."""
    shapes = {name: _shape(pieces) for name, pieces in plan.items()}
    sizes = [ops.matrix_bytes(*shape) if len(shape) == 2 else 4 * shape[0] for shape in shapes.values()]
    starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
    places = {name: slice(start, start + size) for name, start, size in zip(plan, starts, sizes, strict=False)}

    def fill(memory: NDArray[np.uint8]) -> None:
        with Checkpoint(context.model_path) as checkpoint:
            for name, pieces in plan.items():
                values = _stack([piece.read(checkpoint) for piece in pieces]).reshape(shapes[name])
                if values.ndim == 2:
                    ops.write_matrix(values, memory[places[name]])
                else:
                    memory[places[name]].view(np.float32)[:] = widen(values)
                context.progress()

    memory = context.shared_weights(starts[-1], fill)
    vectors = {name: place_weights(memory[places[name]].view(np.float32)) for name in plan if len(shapes[name]) == 1}
    linears = {
        name: Linear(shape[0], shape[1], ops.map_matrix(*shape, memory[places[name]]), vectors.get(f"{name}.bias"))
        for name, shape in shapes.items()
        if len(shape) == 2
    }
    return Stored(vectors, linears)


def _shape(pieces: list[Piece]) -> tuple[int, ...]:
    outputs, inputs = sum(len(piece.kept[0]) for piece in pieces), pieces[0].kept[1:]
    return (outputs, math.prod(map(len, inputs))) if inputs else (outputs,)


def _stack(parts: list[NDArray[Any]]) -> NDArray[Any]:
    if len({part.dtype for part in parts}) > 1:  # Numpy would take bfloat16's bits for integers.
        parts = [widen(part) for part in parts]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]
