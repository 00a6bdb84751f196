"""Which slices of a checkpoint a rank's tensors are, in what format, and where each lies. This needs no Paddle."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from worker.ops.quantized import GROUPS, Quantized

ALIGNMENT = 64  # a cache line

MatrixBytes = Callable[[int, int], int]  # of an unquantized matrix, from its outputs and inputs


@dataclass(frozen=True)
class Piece:
    """A rank's part of one tensor of the checkpoint. Its inputs are all the axes but the first."""

    name: str
    shape: tuple[int, ...]  # in the checkpoint
    outputs: range
    inputs: range
    interleaved_head_dim: int = 0  # If set, reorder each head's rows so that rope pairs its halves, as the ops do.
    stacked: tuple[int, int] | None = None  # If the tensor has one more axis in front: the index in it, and its length.

    @classmethod
    def whole(cls, name: str, *shape: int) -> "Piece":
        return cls(name, shape, range(shape[0]), range(math.prod(shape[1:])))

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def bias(self) -> "Piece":
        """The same outputs' part of this weight's bias."""
        return replace(self, name=f"{self.module}.bias", shape=self.shape[:1], inputs=range(1))

    def rows(self) -> NDArray[np.int64]:
        """The checkpoint's row for each of the rank's."""
        rows = np.arange(self.outputs.start, self.outputs.stop)
        if self.interleaved_head_dim:
            return rows.reshape(-1, self.interleaved_head_dim // 2, 2).swapaxes(1, 2).ravel()
        return rows


@dataclass(frozen=True)
class Vector:
    """Its pieces one after another, as flat float32: `(value + shift) * scale`."""

    pieces: list[Piece]
    shift: float = 0
    scale: float = 1

    def size(self, matrix_bytes: MatrixBytes) -> int:
        return 4 * sum(len(piece.outputs) * len(piece.inputs) for piece in self.pieces)


@dataclass(frozen=True)
class Matrices:
    """One matrix, or one for each expert, and then their orders if they have any. A matrix is its pieces, one below
    another. The biases are the vector `NAME.bias`, if there is one."""

    stack: list[list[Piece]]
    quantized: Quantized | None = None
    leaders: list[Piece] | None = None
    """Set if the checkpoint's own codes are kept: for each matrix, the piece whose groups decide its order."""
    group: int = 0  # Otherwise the quantizer makes the codes, in groups of so many inputs.

    @property
    def pieces(self) -> list[Piece]:
        return [piece for pieces in self.stack for piece in pieces]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(piece.outputs) for piece in self.stack[0]), len(self.stack[0][0].inputs)

    def rows_bytes(self, outputs: int, matrix_bytes: MatrixBytes) -> int:
        """Of a matrix's first rows."""
        return self.quantized.matrix_bytes(outputs) if self.quantized else matrix_bytes(outputs, self.shape[1])

    def weights_bytes(self, matrix_bytes: MatrixBytes) -> int:
        return len(self.stack) * self.rows_bytes(self.shape[0], matrix_bytes)

    def size(self, matrix_bytes: MatrixBytes) -> int:
        order_bytes = 4 * self.quantized.columns if self.quantized and self.quantized.has_order else 0
        return self.weights_bytes(matrix_bytes) + len(self.stack) * order_bytes


Plan = dict[str, Vector | Matrices]


def unquantized(*pieces: Piece) -> Vector | Matrices:
    return Matrices([list(pieces)]) if len(pieces[0].shape) > 1 else Vector(list(pieces))


def with_bias(name: str, *pieces: Piece) -> Plan:
    return {name: unquantized(*pieces), f"{name}.bias": Vector([piece.bias() for piece in pieces])}


def lay_out(plan: Plan, matrix_bytes: MatrixBytes) -> tuple[dict[str, slice], int]:
    """Each tensor's place in a rank's memory, and that memory's size."""
    sizes = [entry.size(matrix_bytes) for entry in plan.values()]
    starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
    places = {name: slice(start, start + size) for name, start, size in zip(plan, starts, sizes, strict=False)}
    return places, starts[-1]


def smallest_format(piece: Piece, bits: int, group: int, reordered: bool = False) -> Quantized:
    """For a rank's part of a matrix whose scales each serve `group` inputs. One with no order is preferred."""
    kept, total = piece.inputs, piece.shape[1]
    is_scattered = reordered and len(kept) < total  # Only the checkpoint knows how many of each group are kept.
    edges = [kept.start, *range(kept.start - kept.start % group + group, kept.stop, group), kept.stop]
    runs = np.diff(edges)

    def with_groups_of(size: int) -> Quantized:
        if is_scattered:
            groups = math.ceil(total / group)
            most = min((len(kept) + groups * (size - 1)) // size, groups * math.ceil(group / size))
            return Quantized(bits, size, most * size, True)
        return Quantized(bits, size, int((runs + -runs % size).sum()), reordered or bool((runs[:-1] % size).any()))

    return min(map(with_groups_of, GROUPS), key=lambda each: (each.has_order, each.matrix_bytes(1)))
