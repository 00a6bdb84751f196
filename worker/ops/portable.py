"""The op set made of Paddle's own ops, on any device. It needs no compiler, and is the oracle for the native kernels.

Only the matmuls with weights, and a tower's attention, have a choice of dtype. All else is float32 on every device.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Protocol

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from worker.ops import dequantize
from worker.ops.bfloat16 import narrow, widen
from worker.ops.interface import Experts, Gelu, Geometry, LayerCache, LayerNorm, Linear, Rows, Upload
from worker.ops.paged import PagedAttention, gather
from worker.ops.upload import place_weights, upload

Dtype = Literal["float32", "bfloat16"]
TOWER_SLAB = {"float32": 64, "bfloat16": 512}  # Patches that attend at once: few for a CPU's caches, many for a card.


class Attention(Protocol):
    def scratch_bytes(self, rows: int, context: int) -> int: ...

    def plan(self, rows: Rows, upload: Upload) -> Any: ...

    def write(self, keys: Tensor, values: Tensor, plan: Any, cache: LayerCache) -> None: ...

    def attend(self, queries: Tensor, plan: Any, cache: LayerCache, slides: bool) -> Tensor: ...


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

    def map_bytes(self, memory: NDArray[np.uint8]) -> Tensor:
        return place_weights(memory.view(np.int32))

    def mixture_bytes(self, rows: int, experts: Experts) -> int:
        up, down = experts.mlps.up, experts.mlps.down
        hidden, width = (each.quantized.columns if each.quantized else each.inputs for each in (up, down))
        # One expert may get every row. Beside an expression's four temporaries, those rows, the normed ones and the sum
        # are alive.
        widening = dequantize.SCRATCH_BYTES if up.quantized or down.quantized else 0
        return 4 * rows * (2 * experts.count + 7 * hidden + 4 * width) + widening

    def scratch_bytes(self, rows: int, widest: int, context: int) -> int:
        # An expression keeps up to four float32 temporaries alive.
        return 4 * 4 * rows * widest + max(self._paged.scratch_bytes(rows, context), dequantize.SCRATCH_BYTES)

    def page(self, rows: Rows, upload: Upload) -> Any:
        return self._paged.plan(rows, upload)

    def embed(self, table: Linear, ids: Tensor, scale: float = 1.0) -> Tensor:
        nearest = paddle.clip(ids, 0, table.outputs - 1)
        inside = paddle.equal(nearest, ids).astype("float32")
        rows = dequantize.some_rows(table, nearest) if table.quantized else paddle.gather(table.weight, nearest)
        return rows.astype("float32") * (inside * scale).unsqueeze(1)

    def project(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return self._apply(linear, self._rms_norm(x, norm))

    def project_gated(self, x: Tensor, norm: Tensor, gate: Linear, up: Linear) -> Tensor:
        x = self._rms_norm(x, norm).astype(self._dtype)
        return self._gate(self._apply(gate, x), self._apply(up, x))

    def project_into(self, x: Tensor, linear: Linear, target: Tensor | None, add: bool) -> Tensor:
        product = self._apply(linear, x).astype("float32")
        return product + target if add and target is not None else product

    def mix_experts(self, x: Tensor, norm: Tensor, experts: Experts, add: bool) -> Tensor:
        """It waits for the device, to learn which experts the rows take."""
        normed, total = self._rms_norm(x, norm).astype("float32"), paddle.zeros_like(x)
        logits = normed.matmul(experts.router.reshape([experts.count, -1]), transpose_y=True)
        chosen, weights = _route(functional.softmax(logits).numpy(), experts)
        for expert in np.unique(chosen).tolist():
            rows, turns = np.nonzero(chosen == expert)
            mlps, own_rows = experts.mlps, upload(rows)
            gate, up, down = (_of_expert(each, expert, experts.count) for each in (mlps.gate, mlps.up, mlps.down))
            own = gather(normed, own_rows)
            output = self._apply(down, self._gate(self._apply(gate, own), self._apply(up, own))).astype("float32")
            total = paddle.index_add(total, own_rows, 0, output * upload(weights[rows, turns, None]))
        return x + total if add else total

    def add_normed(self, x: Tensor, norm: Tensor, target: Tensor) -> Tensor:
        return target + self._rms_norm(x, norm).astype("float32")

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

    def attend(self, queries: Tensor, paging: Any, cache: LayerCache, slides: bool = False) -> Tensor:
        return self._paged.attend(queries, paging, cache, slides)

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
        x = x.astype(self._dtype)
        product = self._quantized_product(linear, x) if linear.quantized else x.matmul(linear.weight, transpose_y=True)
        return product if linear.bias is None else product.astype("float32") + linear.bias

    def _quantized_product(self, linear: Linear, x: Tensor) -> Tensor:
        return dequantize.product(x, linear)

    def _gate(self, gates: Tensor, up: Tensor) -> Tensor:
        gates = gates.astype("float32")
        activated = functional.silu(gates) if self._geometry.activation == "silu" else functional.gelu(gates, True)
        return activated * up.astype("float32")

    def _rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self._geometry.norm_epsilon) * weight


def _route(probabilities: NDArray[Any], experts: Experts) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each row's experts and their weights."""
    scores = probabilities if experts.choice_bias is None else probabilities + experts.choice_bias.numpy()
    chosen = np.argsort(-scores, kind="stable")[:, : experts.chosen]
    weights = np.take_along_axis(probabilities, chosen, 1)
    if experts.least_sum is not None:
        weights /= np.maximum(weights.sum(1, keepdims=True), experts.least_sum)
    return chosen, weights


def _of_expert(stack: Linear, expert: int, count: int) -> Linear:
    def own(tensor: Tensor) -> Tensor:
        length = tensor.shape[0] // count
        return tensor[expert * length : (expert + 1) * length]

    return replace(stack, weight=own(stack.weight), order=None if stack.order is None else own(stack.order))


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = paddle.split(rotation.unsqueeze(1), 2, axis=-1)
    first, second = paddle.split(heads, 2, axis=-1)
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)
