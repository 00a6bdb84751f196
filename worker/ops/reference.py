"""A made-up step of one layer, and what its KV write and attention must give, by numpy. This needs no Paddle."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker.ops import layout
from worker.ops.bfloat16 import NAN, narrow, widen
from worker.ops.interface import Geometry, Rows

TOLERANCE = 0.02  # of the largest value: a few roundings to bfloat16


class AttentionCase:
    def __init__(
        self, geometry: Geometry, chunks: list[range], *, head_norms: bool = True, slides: bool = False
    ) -> None:
        """Each chunk is one sequence's new positions. Its earlier ones are in scattered blocks; all else is NaN."""
        self._geometry, self.slides = geometry, slides
        heads, dim, random = geometry.query_heads + 2 * geometry.kv_heads, geometry.head_dim, np.random.default_rng(0)
        width = math.ceil(max(chunk.stop for chunk in chunks) / geometry.block_size)
        tables = 1 + random.permutation(len(chunks) * width).astype(np.int32).reshape(-1, width)
        positions = np.concatenate(chunks).astype(np.int32)
        self.rows = Rows(positions, np.cumsum([0, *map(len, chunks)], dtype=np.int32), tables)
        self.qkv = narrow(random.standard_normal((len(positions), heads * dim), np.float32))
        self.head_norms = 1 + random.standard_normal(2 * dim, np.float32) / 4 if head_norms else None
        angles = 6 * random.random((len(positions), dim // 2), np.float32)
        self.rotation = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        self.pool = np.full((2, 1 + tables.size, geometry.kv_heads, geometry.block_size * dim), NAN, np.uint16)

        self._written = self.pool.copy()
        queries, new_kv = self._split()
        attended = []
        for chunk, table, start in zip(chunks, tables, self.rows.starts, strict=False):
            own = slice(start, start + len(chunk))
            old_kv = random.standard_normal((2, chunk.start, geometry.kv_heads, dim), np.float32)
            kv = narrow(np.concatenate([old_kv, new_kv[:, own]], axis=1))
            self._store(self.pool, table, kv[:, : chunk.start])
            self._store(self._written, table, kv)
            attended.append(_attend(queries[own], positions[own], widen(kv), geometry.window if slides else chunk.stop))
        self._attended = np.concatenate(attended)

    def check(self, pool: NDArray[Any], attended: NDArray[Any]) -> float:
        """Raise unless these are the pool after the step, and attention's result. Give the latter's relative error."""
        pool, written = widen(pool), widen(self._written)
        pool[np.isnan(written) & (pool == 0)] = np.nan  # The native kernels clear the unwritten slots that they read.
        if not np.allclose(pool, written, rtol=0, atol=TOLERANCE * np.nanmax(np.abs(written)), equal_nan=True):
            raise ArithmeticError("the KV write left the pool different from the reference")
        differences = np.abs(widen(attended) - self._attended).max(1)
        error = float((differences / np.abs(self._attended).max(1)).max())
        if not error < TOLERANCE:
            raise ArithmeticError(f"attention differs from the reference by {error:.1%} of a row's largest value")
        return error

    def _split(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        geometry = self._geometry
        heads = widen(self.qkv).reshape(len(self.qkv), -1, geometry.head_dim)
        *turning, values = np.split(heads, [geometry.query_heads, -geometry.kv_heads], axis=1)
        if self.head_norms is not None:
            turning = [
                x / np.sqrt((x * x).mean(-1, keepdims=True) + geometry.norm_epsilon) * weight
                for x, weight in zip(turning, np.split(self.head_norms, 2), strict=True)
            ]
        turned = [_as_complex(x) * _as_complex(self.rotation)[:, None] for x in turning]
        queries, keys = (np.concatenate([x.real, x.imag], axis=-1) for x in turned)
        return queries, np.stack([keys, values])

    def _store(self, pool: NDArray[Any], table: NDArray[np.int32], kv: NDArray[Any]) -> None:
        size, dim = self._geometry.block_size, self._geometry.head_dim
        index, slots = np.divmod(np.arange(kv.shape[1]), size)
        blocks, heads = table[index, None, None], np.arange(self._geometry.kv_heads)[:, None]
        pool[0][blocks, heads, layout.offsets(size, dim)[slots, None]] = kv[0]
        pool[1][blocks, heads, layout.offsets(dim, size).T[slots, None]] = kv[1]


def _as_complex(halves: NDArray[np.float32]) -> NDArray[Any]:
    real, imaginary = np.split(halves, 2, axis=-1)
    return real + 1j * imaginary


def _attend(queries: NDArray[Any], positions: NDArray[Any], kv: NDArray[Any], window: int) -> NDArray[Any]:
    rows, heads, dim = queries.shape
    keys, values = (x.repeat(heads // x.shape[1], axis=1) for x in kv)
    scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) / dim**0.5
    ages = positions[:, None] - np.arange(len(keys))
    weights = np.where((ages >= 0) & (ages < window), np.exp(scores), 0)
    mixed: NDArray[Any] = weights / weights.sum(-1, keepdims=True) @ values.transpose(1, 0, 2)
    return mixed.transpose(1, 0, 2).reshape(rows, heads * dim)
