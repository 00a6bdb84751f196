"""Attention through Paddle's fused bfloat16 kernel, for XPU.

The kernel knows no blocks. It takes contexts laid end to end, so each layer copies them out of the pool, a bounded
number of tokens at a time. A run is consecutive positions of one sequence, and its context ends with its last row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn.functional.flash_attention import flash_attn_unpadded

from worker.ops.interface import Geometry, LayerCache, Rows, Upload
from worker.ops.layout import PANEL
from worker.ops.paged import PagedWriter, Places, gather, owners

CALL_TOKENS = 1 << 15  # One run with a longer context may pass it, in a call of its own.
_core: Any = paddle.base.core


@dataclass(frozen=True)
class Call:
    rows: slice
    blocks: Tensor
    tokens: Tensor  # the written slots of those blocks. The others may hold NaN, and never reach the kernel.
    row_starts: Tensor  # The kernel reads these two on the host. From the card, each layer would wait for a copy.
    token_starts: Tensor
    most_rows: int
    most_tokens: int


@dataclass(frozen=True)
class FusedPlan(Places):
    calls: list[Call]


class FusedAttention(PagedWriter):
    def scratch_bytes(self, rows: int, context: int) -> int:
        geometry = self._geometry
        tokens = max(CALL_TOKENS, context + geometry.block_size)
        contexts = 5 * 2 * tokens * geometry.kv_heads * geometry.head_dim  # the keys, and four stages of the values
        return contexts + 4 * geometry.query_heads * max(CALL_TOKENS, rows)

    def plan(self, rows: Rows, upload: Upload) -> FusedPlan:
        size, sequences = self._geometry.block_size, owners(rows)
        breaks = np.flatnonzero((np.diff(sequences) != 0) | (np.diff(rows.positions) != 1)) + 1
        edges = np.concatenate([[0], breaks, [len(sequences)]])
        heights, lengths = np.diff(edges), rows.positions[edges[1:] - 1] + 1
        tables, widths = rows.block_tables[sequences[edges[:-1]]], (lengths + size - 1) // size
        calls = []
        for runs in _fill_calls(heights.tolist(), (widths * size).tolist()):
            row_starts, token_starts, block_starts = (_starts(each[runs]) for each in (heights, lengths, widths))
            skipped = size * block_starts[:-1] - token_starts[:-1]
            calls.append(
                Call(
                    slice(int(edges[runs.start]), int(edges[runs.stop])),
                    upload(tables[runs][np.arange(tables.shape[1]) < widths[runs, None]]),
                    upload(np.arange(token_starts[-1]) + skipped.repeat(lengths[runs])),
                    _on_host(row_starts),
                    _on_host(token_starts),
                    int(heights[runs].max()),
                    int(lengths[runs].max()),
                )
            )
        return FusedPlan(*self._places(rows, upload), calls)

    def attend(self, queries: Tensor, plan: FusedPlan, cache: LayerCache, slides: bool) -> Tensor:
        assert not slides, "the kernel knows no windows"
        heads = queries.astype("bfloat16").reshape([queries.shape[0], -1, self._geometry.head_dim])
        return paddle.concat([self._call(heads[call.rows], call, cache) for call in plan.calls]).reshape(queries.shape)

    def _call(self, queries: Tensor, call: Call, cache: LayerCache) -> Tensor:
        """Where a run has fewer rows than tokens, the causal mask must line up their ends, as FlashAttention's does."""
        geometry = self._geometry
        size, dim = geometry.block_size, geometry.head_dim
        attended, _ = flash_attn_unpadded(
            queries,
            _read(cache.keys, call, geometry, [size // PANEL, dim // 2], [0, 2, 4, 1, 3, 5]),
            _read(cache.values, call, geometry, [dim // PANEL, size // 2], [0, 3, 5, 1, 2, 4]),
            call.row_starts,
            call.token_starts,
            call.most_rows,
            call.most_tokens,
            dim**-0.5,
            causal=True,
            training=False,
        )
        return attended


def _read(layer: Tensor, call: Call, geometry: Geometry, panels_and_pairs: list[int], axes: list[int]) -> Tensor:
    """`[tokens, kv_heads, head_dim]`. The axes undo the order of layout.py, and put a token's heads together."""
    tiles = gather(layer, call.blocks).reshape([-1, geometry.kv_heads, *panels_and_pairs, PANEL, 2])
    return gather(tiles.transpose(axes).reshape([-1, geometry.kv_heads, geometry.head_dim]), call.tokens)


def _fill_calls(heights: list[int], slots: list[int]) -> Iterator[slice]:
    """Each call's runs. The kernel keeps a float for each head and row, as if every run were as tall as the tallest."""
    first = tallest = taken = 0
    for run, (height, needed) in enumerate(zip(heights, slots, strict=True)):
        tallest, taken = max(tallest, height), taken + needed
        if run > first and max(taken, tallest * (run + 1 - first)) > CALL_TOKENS:
            yield slice(first, run)
            first, tallest, taken = run, height, needed
    yield slice(first, len(heights))


def _starts(lengths: NDArray[Any]) -> NDArray[np.int32]:
    return np.cumulative_sum(lengths, dtype=np.int32, include_initial=True)


def _on_host(array: NDArray[np.int32]) -> Tensor:
    tensor: Tensor = _core.eager.Tensor(value=array, place=_core.CPUPlace())
    return tensor
