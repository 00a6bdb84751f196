"""The op set of a GPU: our own kernels, and Paddle's bfloat16 matmuls for a dense layer's many rows.

No op waits for the card, and no launch depends on what a tensor holds, so a graph can capture any of them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from worker.ops.cuda.grouped import Form, MatrixAddresses, Result
from worker.ops.cuda.kernels import Kernels, Matrix, Paging, Product, most_parts_floats, parts_floats
from worker.ops.cuda.mixture import Mixture
from worker.ops.interface import Experts, Geometry, LayerCache, Linear, Rows, Upload
from worker.ops.layout import PANEL
from worker.ops.portable import PortableOps

GROUPED_ROWS = 128  # With more, widening a quantized matrix for Paddle's matmul should cost less than it saves.
BAND_WEIGHTS = 1 << 25  # widened at a time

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

    def map_bytes(self, memory: NDArray[np.uint8]) -> Tensor:
        weights = paddle.empty([len(memory)], "uint8")
        self._copy(weights.data_ptr(), memory)
        return weights

    def mixture_bytes(self, rows: int, experts: Experts) -> int:
        return _mixture(experts).workspace_bytes(rows)

    def scratch_bytes(self, rows: int, widest: int, context: int) -> int:
        # A band's room also holds GROUPED_ROWS rows in a matrix's columns, which may be more than its inputs.
        return 4 * 4 * rows * widest + max(4 * most_parts_floats(self._geometry, rows), 2 * BAND_WEIGHTS)

    def page(self, rows: Rows, upload: Upload) -> tuple[Paging, list[Tensor]]:
        tensors = [upload(array) for array in (rows.positions, rows.starts, rows.block_tables)]
        positions, starts, tables = (tensor.data_ptr() for tensor in tensors)
        return Paging(positions, starts, tables, len(rows.positions), *rows.block_tables.shape), tensors

    def embed(self, table: Linear, ids: Tensor, scale: float = 1.0) -> Tensor:
        if not table.quantized:
            return super().embed(table, ids, scale)
        out = paddle.empty([ids.shape[0], table.inputs], "float32")
        self._kernels.grouped.embed(_weights(table), ids.data_ptr(), ids.shape[0], scale, out.data_ptr())
        return out

    def project(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        if _is_grouped(x, linear):
            return self._multiply(self._rms_norm(x, norm), [linear])
        if linear.quantized or not (sizes := _sizes(x, linear)).is_few:
            return super().project(x, norm, linear)
        out = paddle.empty([sizes.rows, sizes.outputs], "bfloat16")
        self._kernels.project_few(sizes, x.data_ptr(), norm.data_ptr(), _matrix(linear), out.data_ptr())
        return out

    def project_gated(self, x: Tensor, norm: Tensor, gate: Linear, up: Linear) -> Tensor:
        if _is_grouped(x, up):
            return self._multiply(self._rms_norm(x, norm), [gate, up])
        if up.quantized or not (sizes := _sizes(x, up)).is_few:
            return super().project_gated(x, norm, gate, up)
        out = paddle.empty([sizes.rows, sizes.outputs], "bfloat16")
        matrices = _matrix(gate), _matrix(up)
        self._kernels.project_few_gated(sizes, x.data_ptr(), norm.data_ptr(), *matrices, out.data_ptr())
        return out

    def project_into(self, x: Tensor, linear: Linear, target: Tensor | None, add: bool) -> Tensor:
        x, sizes = x.astype("bfloat16"), _sizes(x, linear)
        if target is None:
            target, add = paddle.empty([sizes.rows, sizes.outputs], "float32"), False
        if _is_grouped(x, linear):
            self._multiply(x, [linear], target, Result.ADDED if add else Result.FLOAT32)
        elif sizes.is_few and not linear.quantized:
            self._kernels.project_few_into(sizes, x.data_ptr(), _matrix(linear), target.data_ptr(), add)
        elif add and linear.bias is None:
            product = self._apply(linear, x)
            self._kernels.add_residual(product.data_ptr(), target.data_ptr(), sizes.rows * sizes.outputs)
        else:
            return super().project_into(x, linear, target, add)
        return target

    def mix_experts(self, x: Tensor, norm: Tensor, experts: Experts, add: bool) -> Tensor:
        mixture, rows = _mixture(experts), x.shape[0]
        workspace = paddle.empty([mixture.workspace_bytes(rows)], "uint8")
        self._kernels.mixture.mix(mixture, x.data_ptr(), rows, norm.data_ptr(), workspace.data_ptr(), add)
        return x

    def add_normed(self, x: Tensor, norm: Tensor, target: Tensor) -> Tensor:
        self._kernels.add_normed(x.data_ptr(), norm.data_ptr(), target.data_ptr(), *x.shape)
        return target

    def store_kv(
        self, qkv: Tensor, head_norms: Tensor | None, rotation: Tensor, paging: Any, cache: LayerCache
    ) -> Tensor:
        qkv = qkv.astype("bfloat16")
        queries = paddle.empty([qkv.shape[0], self._geometry.query_heads * self._geometry.head_dim], "bfloat16")
        inputs = qkv.data_ptr(), _address(head_norms), rotation.data_ptr()
        self._kernels.store_kv(paging[0], cache.keys.data_ptr(), cache.values.data_ptr(), *inputs, queries.data_ptr())
        return queries

    def attend(self, queries: Tensor, paging: Any, cache: LayerCache, slides: bool = False) -> Tensor:
        scratch = paddle.empty([parts_floats(self._geometry, paging[0].rows, paging[0].sequences)], "float32")
        out = paddle.empty(queries.shape, "bfloat16")
        pool = cache.keys.data_ptr(), cache.values.data_ptr()
        self._kernels.attend(paging[0], *pool, queries.data_ptr(), scratch.data_ptr(), out.data_ptr(), slides)
        return out

    def _multiply(
        self, x: Tensor, linears: list[Linear], out: Tensor | None = None, result: Result = Result.BFLOAT16
    ) -> Tensor:
        matrices, rows = [_weights(linear) for linear in linears], x.shape[0]
        out = paddle.empty([rows, linears[0].outputs], "bfloat16") if out is None else out
        size = matrices[0].scratch_bytes(rows)
        scratch = paddle.empty([size], "uint8") if size else None
        self._kernels.grouped.multiply(matrices, x.data_ptr(), rows, _address(scratch), out.data_ptr(), result)
        return out

    def _quantized_product(self, linear: Linear, x: Tensor) -> Tensor:
        weights, outputs, parts = _weights(linear), range(linear.outputs), []
        height = max(BAND_WEIGHTS // (PANEL * linear.inputs), 1) * PANEL
        for first in outputs[::height]:
            own = outputs[first : first + height]
            band = paddle.empty([len(own), linear.inputs], "bfloat16")
            self._kernels.grouped.widen(weights, own, band.data_ptr())
            parts.append(x.matmul(band, transpose_y=True))
            del band  # before the next is made
        product: Tensor = paddle.concat(parts, 1) if len(parts) > 1 else parts[0]
        return product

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
    return Matrix(linear.weight.data_ptr(), _address(linear.bias))


def _is_grouped(x: Tensor, linear: Linear) -> bool:
    return linear.quantized is not None and x.shape[0] <= GROUPED_ROWS


def _weights(linear: Linear) -> MatrixAddresses:
    form = Form(linear.outputs, linear.inputs, linear.quantized)
    return MatrixAddresses(form, linear.weight.data_ptr(), _address(linear.bias), _address(linear.order))


def _mixture(experts: Experts) -> Mixture:
    router, mlps = (experts.router.data_ptr(), _address(experts.choice_bias)), experts.mlps
    matrices = _weights(mlps.gate), _weights(mlps.up), _weights(mlps.down)
    return Mixture(experts.count, experts.chosen, *router, experts.least_sum, *matrices)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
