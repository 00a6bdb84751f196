"""The op set of a GPU: Paddle's bfloat16 matmuls, with our own kernels between them."""

from typing import Any

import paddle
from paddle import Tensor

from worker.ops.cuda.kernels import Kernels, Paging, most_parts_floats, parts_floats
from worker.ops.interface import Geometry, LayerCache, Rows, Upload
from worker.ops.portable import PortableOps


class CudaOps(PortableOps):
    def __init__(self, geometry: Geometry, threads: int, kernels: Kernels) -> None:
        """The kernels must launch on Paddle's stream: a tensor's memory is reused as soon as it is dropped."""
        super().__init__(geometry, threads, "bfloat16")
        self._kernels = kernels

    def scratch_bytes(self, rows: int, widest: int, context: int) -> int:
        return 4 * (2 * rows * widest + most_parts_floats(self._geometry, rows))

    def page(self, rows: Rows, upload: Upload) -> tuple[Paging, list[Tensor]]:
        tensors = [upload(array) for array in (rows.positions, rows.starts, rows.block_tables)]
        positions, starts, tables = (tensor.data_ptr() for tensor in tensors)
        return Paging(positions, starts, tables, len(rows.positions), *rows.block_tables.shape), tensors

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
