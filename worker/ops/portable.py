"""The op set made of Paddle's own ops, in float32. It needs no compiler, and is the oracle for the native kernels."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from worker.ops import layout
from worker.ops.bfloat16 import widen
from worker.ops.interface import Gelu, Geometry, LayerCache, LayerNorm, Linear, Rows
from worker.ops.upload import upload

QUERY_SLAB = 64  # Rows that attend at once. It bounds the memory of their scores.


class PortableOps:
    def __init__(self, geometry: Geometry, threads: int) -> None:
        paddle.base.core.set_num_threads(threads)
        self._geometry = geometry
        # Both are [slot, element of the head].
        self._key_offsets = upload(layout.offsets(geometry.block_size, geometry.head_dim))
        self._value_offsets = upload(layout.offsets(geometry.head_dim, geometry.block_size).T.copy())

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        return 4 * outputs * inputs

    def write_matrix(self, values: NDArray[Any], memory: NDArray[np.uint8]) -> None:
        memory.view(np.float32).reshape(values.shape)[:] = widen(values)

    def map_matrix(self, outputs: int, inputs: int, memory: NDArray[np.uint8]) -> Tensor:
        return paddle.from_dlpack(memory.view(np.float32).reshape(outputs, inputs))

    def scratch_bytes(self, rows: int, widest: int, context: int) -> int:
        geometry = self._geometry
        scores = geometry.query_heads * min(rows, QUERY_SLAB) * context
        keys = geometry.kv_heads * geometry.head_dim * context
        return 4 * 4 * (rows * widest + scores + keys)  # An expression keeps up to four float32 temporaries alive.

    def embed(self, table: Linear, ids: NDArray[np.int32]) -> Tensor:
        found = paddle.index_select(table.weight, upload(ids.clip(0, table.outputs - 1)))
        inside = upload((ids >= 0) & (ids < table.outputs))
        return paddle.where(inside.unsqueeze(1), found, paddle.zeros_like(found))

    def project(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return _apply(linear, self._rms_norm(x, norm))

    def project_gated(self, x: Tensor, norm: Tensor, gate: Linear, up: Linear) -> Tensor:
        x = self._rms_norm(x, norm)
        return functional.silu(_apply(gate, x)) * _apply(up, x)

    def project_into(self, x: Tensor, linear: Linear, target: Tensor, add: bool) -> Tensor:
        return _apply(linear, x) + target if add else _apply(linear, x)

    def store_kv(
        self, qkv: Tensor, head_norms: Tensor | None, rotation: Tensor, rows: Rows, cache: LayerCache
    ) -> Tensor:
        geometry = self._geometry
        heads = qkv.reshape([len(rows.positions), -1, geometry.head_dim])
        queries, keys, values = paddle.split(heads, [geometry.query_heads, geometry.kv_heads, geometry.kv_heads], 1)
        if head_norms is not None:
            query_norm, key_norm = paddle.split(head_norms, 2)
            queries, keys = self._rms_norm(queries, query_norm), self._rms_norm(keys, key_norm)
        self._write(cache.keys, self._key_offsets, rows, _rotate(keys, rotation))
        self._write(cache.values, self._value_offsets, rows, values)
        return _rotate(queries, rotation).flatten(1)

    def attend(self, queries: Tensor, rows: Rows, cache: LayerCache) -> Tensor:
        results = []
        for table, (start, stop) in zip(rows.block_tables, pairwise(rows.starts.tolist()), strict=True):
            if start == stop:
                continue
            length = int(rows.positions[stop - 1]) + 1
            keys = self._read(cache.keys, self._key_offsets, table, length)
            values = self._read(cache.values, self._value_offsets, table, length)
            for first in range(start, stop, QUERY_SLAB):
                slab = slice(first, min(first + QUERY_SLAB, stop))
                results.append(self._attend_slab(queries[slab], rows.positions[slab], keys, values))
        return paddle.concat(results)

    def encoder_scratch_bytes(self, rows: int, widest: int, heads: int, head_dim: int) -> int:
        return 4 * 4 * rows * (widest + heads * QUERY_SLAB)

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return functional.layer_norm(x, x.shape[1], norm.weight, norm.bias, norm.epsilon)

    def dense(self, x: Tensor, linear: Linear, gelu: Gelu | None = None) -> Tensor:
        return functional.gelu(_apply(linear, x), gelu == "tanh") if gelu else _apply(linear, x)

    def attend_all(self, qkv: Tensor, heads: int, rotation: Tensor | None) -> Tensor:
        count = qkv.shape[0]
        queries, keys, values = paddle.split(qkv.reshape([count, 3 * heads, -1]), 3, axis=1)
        if rotation is not None:
            queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        queries = queries * queries.shape[2] ** -0.5
        queries, keys, values = (part.transpose([1, 0, 2]).contiguous() for part in (queries, keys, values))
        slabs = [
            functional.softmax(queries[:, first : first + QUERY_SLAB].matmul(keys, transpose_y=True)).matmul(values)
            for first in range(0, count, QUERY_SLAB)
        ]
        return paddle.concat(slabs, axis=1).transpose([1, 0, 2]).reshape([count, -1])

    def then(self, callback: Callable[[], None]) -> None:
        callback()

    def wait(self) -> None:
        pass  # Each op has finished when it returns.

    def _attend_slab(self, queries: Tensor, positions: NDArray[np.int32], keys: Tensor, values: Tensor) -> Tensor:
        kv_heads, length, head_dim = keys.shape
        count = len(positions)
        grouped = queries.reshape([count, kv_heads, -1, head_dim]).transpose([1, 2, 0, 3])
        scores = (grouped.reshape([kv_heads, -1, head_dim]) * head_dim**-0.5).matmul(keys, transpose_y=True)
        future = np.where(np.arange(length) > positions[:, None], np.float32(-np.inf), np.float32(0))
        weights = functional.softmax(scores.reshape([-1, count, length]) + upload(future))
        mixed: Tensor = weights.reshape([kv_heads, -1, length]).matmul(values)
        return mixed.reshape([-1, count, head_dim]).transpose([1, 0, 2]).reshape([count, -1])

    def _write(self, tiles: Tensor, offsets: Tensor, rows: Rows, heads: Tensor) -> None:
        sequences = np.repeat(np.arange(len(rows.block_tables)), np.diff(rows.starts))
        table_index, slots = np.divmod(rows.positions, self._geometry.block_size)
        where = (
            upload(rows.block_tables[sequences, table_index].astype(np.int64)).reshape([-1, 1, 1]),
            paddle.arange(self._geometry.kv_heads).reshape([1, -1, 1]),
            paddle.index_select(offsets, upload(slots)).unsqueeze(1),
        )
        paddle.index_put_(tiles, where, heads.astype("bfloat16").view("int16"))

    def _read(self, tiles: Tensor, offsets: Tensor, table: NDArray[np.int32], length: int) -> Tensor:
        """`[kv_heads, length, head_dim]`, without the slots past `length`, which may hold NaN."""
        geometry = self._geometry
        blocks = upload(table[: -(-length // geometry.block_size)])
        stored = paddle.gather(tiles, blocks).view("bfloat16").astype("float32")
        by_slot = paddle.gather(stored, offsets.flatten(), axis=2).transpose([1, 0, 2])
        return by_slot.reshape([geometry.kv_heads, -1, geometry.head_dim])[:, :length].contiguous()

    def _rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self._geometry.norm_epsilon) * weight


def _apply(linear: Linear, x: Tensor) -> Tensor:
    product: Tensor = x.matmul(linear.weight, transpose_y=True)
    return product if linear.bias is None else product + linear.bias


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = paddle.split(rotation.unsqueeze(1), 2, axis=-1)
    first, second = paddle.split(heads, 2, axis=-1)
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)
