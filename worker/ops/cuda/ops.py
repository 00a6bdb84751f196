"""The op set of a GPU: Paddle's bfloat16 matmuls with our own kernels between them, and for a few rows ours alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from worker.ops.cuda.kernels import Kernels, Matrix, Paging, Product, most_parts_floats, parts_floats
from worker.ops.interface import Geometry, LayerCache, Linear, Rows, Upload
from worker.ops.portable import PortableOps

Copy = Callable[[int, NDArray[np.uint8]], None]  # to an address on the card


class CudaOps(PortableOps):
    def __init__(self, geometry: Geometry, threads: int, kernels: Kernels, copy: Copy) -> None:
        """The kernels must launch on Paddle's stream: a tensor's memory is reused as soon as it is dropped."""
        super().__init__(geometry, threads, "bfloat16")
        self._kernels, self._copy = kernels, copy

    def map_matrix(self, outputs: int, inputs: int, memory: NDArray[np.uint8]) -> Tensor:
        weights = paddle.empty([outputs, inputs], "bfloat16")
        self._copy(weights.data_ptr(), memory)
        return weights

    def scratch_bytes(self, rows: int, widest: int, context: int) -> int:
        return 4 * (2 * rows * widest + most_parts_floats(self._geometry, rows))

    def page(self, rows: Rows, upload: Upload) -> tuple[Paging, list[Tensor]]:
        tensors = [upload(array) for array in (rows.positions, rows.starts, rows.block_tables)]
        positions, starts, tables = (tensor.data_ptr() for tensor in tensors)
        return Paging(positions, starts, tables, len(rows.positions), *rows.block_tables.shape), tensors

    def project(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        if not (sizes := _sizes(x, linear)).is_few:
            return super().project(x, norm, linear)
        out = paddle.empty([sizes.rows, sizes.outputs], "bfloat16")
        self._kernels.project_few(sizes, x.data_ptr(), norm.data_ptr(), _matrix(linear), out.data_ptr())
        return out

    def project_gated(self, x: Tensor, norm: Tensor, gate: Linear, up: Linear) -> Tensor:
        if not (sizes := _sizes(x, up)).is_few:
            return super().project_gated(x, norm, gate, up)
        out = paddle.empty([sizes.rows, sizes.outputs], "bfloat16")
        matrices = _matrix(gate), _matrix(up)
        self._kernels.project_few_gated(sizes, x.data_ptr(), norm.data_ptr(), *matrices, out.data_ptr())
        return out

    def project_into(self, x: Tensor, linear: Linear, target: Tensor, add: bool) -> Tensor:
        if (sizes := _sizes(x, linear)).is_few:
            x = x.astype("bfloat16")
            self._kernels.project_few_into(sizes, x.data_ptr(), _matrix(linear), target.data_ptr(), add)
        elif add and linear.bias is None:
            product = self._apply(linear, x)
            self._kernels.add_residual(product.data_ptr(), target.data_ptr(), sizes.rows * sizes.outputs)
        else:
            return super().project_into(x, linear, target, add)
        return target

    def store_kv(
        self, qkv: Tensor, head_norms: Tensor | None, rotation: Tensor, paging: Any, cache: LayerCache
    ) -> Tensor:
        qkv = qkv.astype("bfloat16")
        queries = paddle.empty([qkv.shape[0], self._geometry.query_heads * self._geometry.head_dim], "bfloat16")
        inputs = qkv.data_ptr(), 0 if head_norms is None else head_norms.data_ptr(), rotation.data_ptr()
        self._kernels.store_kv(paging[0], cache.keys.data_ptr(), cache.values.data_ptr(), *inputs, queries.data_ptr())
        return queries

    def attend(self, queries: Tensor, paging: Any, cache: LayerCache) -> Tensor:
        scratch = paddle.empty([parts_floats(self._geometry, paging[0].rows, paging[0].sequences)], "float32")
        out = paddle.empty(queries.shape, "bfloat16")
        self._kernels.attend(paging[0], *(x.data_ptr() for x in (cache.keys, cache.values, queries, scratch, out)))
        return out

    def _rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        out = paddle.empty(x.shape, "bfloat16")
        self._kernels.rms_norm(x.data_ptr(), weight.data_ptr(), out.data_ptr(), *x.shape)
        return out

    def _gate(self, gates: Tensor, up: Tensor) -> Tensor:
        gates, up, out = gates.astype("bfloat16"), up.astype("bfloat16"), paddle.empty(up.shape, "bfloat16")
        self._kernels.gate(gates.data_ptr(), up.data_ptr(), out.data_ptr(), up.shape[0] * up.shape[1])
        return out


def _sizes(x: Tensor, linear: Linear) -> Product:
    return Product(x.shape[0], linear.inputs, linear.outputs)


def _matrix(linear: Linear) -> Matrix:
    return Matrix(linear.weight.data_ptr(), 0 if linear.bias is None else linear.bias.data_ptr())
