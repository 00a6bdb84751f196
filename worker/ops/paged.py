"""The KV write and attention over the pool, in Paddle's own ops on any device.

A sequence's rows are cut into runs. Runs of about the same height and context make a slab, which gathers its tiles
and attends in one batch of matmuls. So the number of ops follows the amount of work, not the number of requests.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from worker.ops import layout
from worker.ops.interface import Geometry, LayerCache, Rows, Upload
from worker.ops.upload import upload

RUN_ROWS = 64
SLAB_ELEMENTS = 1 << 23  # of scores and keys together. One run with a long context may pass it, as a slab of its own.
GATHER_INDICES = 1 << 15  # The XPU's kernel crashes on very many at once.


@dataclass(frozen=True)
class Slab:
    queries: Tensor  # [runs * kv_heads * height * group]: which of the step's queries, the last repeated as padding
    tiles: Tensor  # [runs * kv_heads * blocks]
    slots: Tensor  # [context]: 0, 1, 2 and so on
    positions: Tensor  # [runs, 1, height * group, 1]
    last_positions: Tensor  # [runs, 1, 1, 1]


@dataclass(frozen=True)
class Places:
    """Where a step's KV goes. Like all of a step's indices, they are the same for every layer."""

    key_places: tuple[Tensor, Tensor]  # the tiles, and the offsets in them: together [rows, kv_heads, head_dim]
    value_places: tuple[Tensor, Tensor]


@dataclass(frozen=True)
class PagedPlan(Places):
    slabs: list[Slab]
    order: Tensor  # where each query is among the slabs' results


class PagedWriter:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        # Both are [slot, element of the head].
        self._key_offsets = layout.offsets(geometry.block_size, geometry.head_dim)
        self._value_offsets = layout.offsets(geometry.head_dim, geometry.block_size).T

    def write(self, keys: Tensor, values: Tensor, plan: Places, cache: LayerCache) -> None:
        paddle.index_put_(_tiles(cache.keys), plan.key_places, keys.astype("bfloat16"))
        paddle.index_put_(_tiles(cache.values), plan.value_places, values.astype("bfloat16"))

    def _places(self, rows: Rows, upload: Upload) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        heads = np.arange(self._geometry.kv_heads)
        blocks, slots = np.divmod(rows.positions, self._geometry.block_size)
        tiles = upload(rows.block_tables[owners(rows), blocks, None, None] * len(heads) + heads[:, None])
        return (tiles, upload(self._key_offsets[slots, None])), (tiles, upload(self._value_offsets[slots, None]))


class PagedAttention(PagedWriter):
    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry)
        self._key_order, self._value_order = upload(self._key_offsets.ravel()), upload(self._value_offsets.ravel())
        self._lowest, self._zero = (upload(np.full(1, value, np.float32)) for value in (-math.inf, 0))

    def scratch_bytes(self, rows: int, context: int) -> int:
        slab = max(SLAB_ELEMENTS, self._elements(min(rows, RUN_ROWS), context + self._geometry.block_size))
        return 4 * 4 * slab  # An expression keeps up to four float32 temporaries alive.

    def plan(self, rows: Rows, upload: Upload) -> PagedPlan:
        geometry, heads, sequences = self._geometry, np.arange(self._geometry.kv_heads), owners(rows)
        query_ids = np.arange(len(sequences) * geometry.query_heads).reshape(len(sequences), len(heads), -1)
        slabs, order, done = [], np.empty(query_ids.size, np.int64), 0
        for runs in self._slab_rows(rows, sequences):
            queries, positions = query_ids[runs].swapaxes(1, 2).ravel(), rows.positions[runs]
            width = positions.max() // geometry.block_size + 1
            tiles = rows.block_tables[sequences[runs[:, 0]], None, :width] * len(heads) + heads[:, None]
            context = np.arange(width * geometry.block_size, dtype=np.int32)
            each = positions.repeat(query_ids.shape[2], axis=1)[:, None, :, None]
            slabs.append(Slab(*map(upload, (queries, tiles.ravel(), context, each, each[:, :, -1:].copy()))))
            order[queries] = done + np.arange(len(queries))
            done += len(queries)
        return PagedPlan(*self._places(rows, upload), slabs, upload(order))

    def attend(self, queries: Tensor, plan: PagedPlan, cache: LayerCache, slides: bool) -> Tensor:
        head_dim = self._geometry.head_dim
        scaled = queries.reshape([-1, head_dim]) * head_dim**-0.5
        results = [self._attend_slab(scaled, slab, cache, slides) for slab in plan.slabs]
        return gather(paddle.concat(results), plan.order).reshape(queries.shape)

    def _attend_slab(self, queries: Tensor, slab: Slab, cache: LayerCache, slides: bool) -> Tensor:
        shape = [slab.positions.shape[0], self._geometry.kv_heads, -1, self._geometry.head_dim]

        def read(tiles: Tensor, order: Tensor) -> Tensor:
            stored = gather(_tiles(tiles), slab.tiles).astype("float32")
            return gather(stored, order, axis=1).reshape(shape)

        scores = gather(queries, slab.queries).reshape(shape)
        scores = scores.matmul(read(cache.keys, self._key_order), transpose_y=True)
        if slides:
            scores = paddle.where(slab.positions - slab.slots >= self._geometry.window, self._lowest, scores)
        # Unwritten slots may hold NaN, which neither a weight of zero nor an added mask would remove.
        # `masked_fill` came late to the XPU, and Paddle runs an op that a device lacks on the CPU.
        scores = functional.softmax(paddle.where(slab.slots > slab.positions, self._lowest, scores))
        is_unwritten = slab.slots.unsqueeze(1) > slab.last_positions
        values = paddle.where(is_unwritten, self._zero, read(cache.values, self._value_order))
        mixed: Tensor = scores.matmul(values)
        return mixed.reshape([-1, shape[-1]])

    def _slab_rows(self, rows: Rows, sequences: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
        """Each slab's `[runs, height]` rows. Padding at most doubles a run's height, and its context."""
        size = self._geometry.block_size
        firsts = np.flatnonzero((np.arange(len(sequences)) - rows.starts[sequences]) % RUN_ROWS == 0)
        lasts = np.append(firsts[1:], len(sequences)) - 1
        extents = np.stack([lasts - firsts + 1, rows.positions[lasts] // size + 1], axis=1)  # in rows and in blocks
        kinds = np.ceil(np.log2(extents))
        for kind in np.unique(kinds, axis=0):
            alike = (kinds == kind).all(axis=1)
            height, width = extents[alike].max(axis=0).tolist()
            runs = np.minimum(firsts[alike, None] + np.arange(height), lasts[alike, None])
            most = max(SLAB_ELEMENTS // self._elements(height, width * size), 1)
            yield from np.split(runs, range(most, len(runs), most))

    def _elements(self, height: int, context: int) -> int:
        geometry = self._geometry
        return context * (geometry.query_heads * height + geometry.kv_heads * geometry.head_dim)


def owners(rows: Rows) -> NDArray[np.int64]:
    """Each row's sequence."""
    return np.repeat(np.arange(len(rows.block_tables)), np.diff(rows.starts))


def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    if indices.shape[0] <= GATHER_INDICES:
        return paddle.gather(x, indices, axis)
    firsts = range(0, indices.shape[0], GATHER_INDICES)
    return paddle.concat([paddle.gather(x, indices[first : first + GATHER_INDICES], axis) for first in firsts], axis)


def _tiles(layer: Tensor) -> Tensor:
    return layer.reshape([-1, layer.shape[2]])
