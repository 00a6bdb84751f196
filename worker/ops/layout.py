"""The one order in which bfloat16 matrices are kept: the native kernels' weights, and every op set's KV.

A matrix `[outputs, inputs]` is stored as `[outputs / 16, inputs / 2, 16, 2]`. Sixteen outputs make a panel, and one
64-byte line of a panel holds two neighbouring inputs for each of them, which is what a bfloat16 dot product takes.

A K tile is the matrix `[block_size, head_dim]` and a V tile the matrix `[head_dim, block_size]`, so both of
attention's products are ordinary matmuls.
"""

import math
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

PANEL = 16

Element = TypeVar("Element", bound=np.generic)


def padded_outputs(outputs: int) -> int:
    """A matmul takes two panels at a time."""
    return outputs + -outputs % (2 * PANEL)


def padded_shape(outputs: int, inputs: int) -> tuple[int, int]:
    return padded_outputs(outputs), inputs + inputs % 2


def matrix_bytes(outputs: int, inputs: int) -> int:
    """Of a matrix of weights, with its padding."""
    return 2 * math.prod(padded_shape(outputs, inputs))


def pack(matrix: NDArray[Element]) -> NDArray[Element]:
    """A view of the matrix in stored order."""
    outputs, inputs = matrix.shape
    return matrix.reshape(outputs // PANEL, PANEL, inputs // 2, 2).transpose(0, 2, 1, 3)


def offsets(outputs: int, inputs: int) -> NDArray[np.int64]:
    """Where each element of a matrix is stored."""
    stored_order = pack(np.arange(outputs * inputs).reshape(outputs, inputs))
    return np.argsort(stored_order, axis=None).reshape(outputs, inputs)
