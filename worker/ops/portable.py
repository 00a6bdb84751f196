"""The op set made of Paddle's own ops, on any device. It needs no compiler, and is the oracle for the native kernels.

Only the matmuls with weights, and a tower's attention, have a choice of dtype. All else is float32 on every device.
"""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from worker.ops.bfloat16 import narrow, widen
from worker.ops.interface import Gelu, Geometry, LayerCache, LayerNorm, Linear, Rows, Upload
from worker.ops.paged import PagedAttention
from worker.ops.upload import place_weights

Dtype = Literal["float32", "bfloat16"]
TOWER_SLAB = {"float32": 64, "bfloat16": 512}  # Patches that attend at once: few for a CPU's caches, many for a card.


class Attention(Protocol):
    def scratch_bytes(self, rows: int, context: int) -> int: ...

    def plan(self, rows: Rows, upload: Upload) -> Any: ...

    def write(self, keys: Tensor, values: Tensor, plan: Any, cache: LayerCache) -> None: ...

    def attend(self, queries: Tensor, plan: Any, cache: LayerCache) -> Tensor: ...


class PortableOps:
    def __init__(self, geometry: Geometry, threads: int, dtype: Dtype = "float32") -> None:
        """Paddle has no bfloat16 matmul on the CPU."""
        paddle.base.core.set_num_threads(threads)
        self._geometry, self._dtype = geometry, dtype
        self._stored_as = np.dtype(np.float32 if dtype == "float32" else np.uint16)
        self._paged: Attention = PagedAttention(geometry)

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        return self._stored_as.itemsize * outputs * inputs

    def write_matrix(self, values: NDArray[Any], memory: NDArray[np.uint8]) -> None:
        stored = widen(values) if self._dtype == "float32" else narrow(values)
        memory.view(self._stored_as).reshape(values.shape)[:] = stored

    def map_matrix(self, outputs: int, inputs: int, memory: NDArray[np.uint8]) -> Tensor:
        return place_weights(memory.view(self._stored_as).reshape(outputs, inputs))

    def scratch_bytes(self, rows: int, widest: int, context: int) -> int:
        # An expression keeps up to four float32 temporaries alive.
        return 4 * 4 * rows * widest + self._paged.scratch_bytes(rows, context)

    def page(self, rows: Rows, upload: Upload) -> Any:
        return self._paged.plan(rows, upload)

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        nearest = paddle.clip(ids, 0, table.outputs - 1)
        inside = paddle.equal(nearest, ids).astype("float32")
        return paddle.gather(table.weight, nearest).astype("float32") * inside.unsqueeze(1)

    def project(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return self._apply(linear, self._rms_norm(x, norm))

    def project_gated(self, x: Tensor, norm: Tensor, gate: Linear, up: Linear) -> Tensor:
        x = self._rms_norm(x, norm).astype(self._dtype)
        return self._gate(self._apply(gate, x), self._apply(up, x))

    def project_into(self, x: Tensor, linear: Linear, target: Tensor, add: bool) -> Tensor:
        product = self._apply(linear, x).astype("float32")
        return product + target if add else product

    def store_kv(
        self, qkv: Tensor, head_norms: Tensor | None, rotation: Tensor, paging: Any, cache: LayerCache
    ) -> Tensor:
        geometry = self._geometry
        heads = qkv.astype("float32").reshape([qkv.shape[0], -1, geometry.head_dim])
        queries, keys, values = paddle.split(heads, [geometry.query_heads, geometry.kv_heads, geometry.kv_heads], 1)
        if head_norms is not None:
            query_norm, key_norm = paddle.split(head_norms, 2)
            queries, keys = self._rms_norm(queries, query_norm), self._rms_norm(keys, key_norm)
        self._paged.write(_rotate(keys, rotation), values, paging, cache)
        return _rotate(queries, rotation).flatten(1)

    def attend(self, queries: Tensor, paging: Any, cache: LayerCache) -> Tensor:
        return self._paged.attend(queries, paging, cache)

    def encoder_scratch_bytes(self, rows: int, widest: int, heads: int, head_dim: int) -> int:
        return 4 * 4 * rows * (widest + heads * TOWER_SLAB[self._dtype])

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return functional.layer_norm(x, x.shape[1], norm.weight, norm.bias, norm.epsilon)

    def dense(self, x: Tensor, linear: Linear, gelu: Gelu | None = None, onto: Tensor | None = None) -> Tensor:
        product = self._apply(linear, x).astype("float32")
        activated = functional.gelu(product, gelu == "tanh") if gelu else product
        return activated if onto is None else activated + onto

    def attend_all(self, qkv: Tensor, heads: int, rotation: Tensor | None, progress: Callable[[], None]) -> Tensor:
        count, slab = qkv.shape[0], TOWER_SLAB[self._dtype]
        queries, keys, values = paddle.split(qkv.reshape([count, 3 * heads, -1]), 3, axis=1)
        if rotation is not None:
            queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        parts = queries * queries.shape[2] ** -0.5, keys, values
        queries, keys, values = (part.transpose([1, 0, 2]).contiguous().astype(self._dtype) for part in parts)
        slabs = []
        for first in range(0, count, slab):
            weights = functional.softmax(paddle.matmul(queries[:, first : first + slab], keys, transpose_y=True))  # type: ignore[no-untyped-call]
            slabs.append(paddle.matmul(weights, values))  # type: ignore[no-untyped-call]
            progress()
        return paddle.concat(slabs, axis=1).astype("float32").transpose([1, 0, 2]).reshape([count, -1])

    def then(self, callback: Callable[[], None]) -> None:
        callback()

    def wait(self) -> None:
        pass  # Paddle keeps its own ops in order.

    def _apply(self, linear: Linear, x: Tensor) -> Tensor:
        product: Tensor = paddle.matmul(x.astype(self._dtype), linear.weight, transpose_y=True)  # type: ignore[no-untyped-call]
        return product if linear.bias is None else product.astype("float32") + linear.bias

    def _gate(self, gates: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gates.astype("float32")) * up.astype("float32")

    def _rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self._geometry.norm_epsilon) * weight


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = paddle.split(rotation.unsqueeze(1), 2, axis=-1)
    first, second = paddle.split(heads, 2, axis=-1)
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)
