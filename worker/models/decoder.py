"""One rank's forward pass, for every architecture in families.py and over any op set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from worker.models.rope import Rope
from worker.models.spec import DecoderSpec
from worker.models.weights import Layer, Weights
from worker.ops.interface import LayerCache, Linear, Ops, Rows, Upload
from worker.runner import Batch, RunnerContext

LARGE_STEP_ROWS = 16  # Such a step reports progress between a layer's matmuls too.


@dataclass(frozen=True)
class Step:
    """A batch on the device. Running it uploads nothing more, so it never waits for a card and can be captured."""

    ids: Tensor  # within this rank's part of the vocabulary
    rotations: list[Tensor]  # rope's cosines and sines: the last is for sliding layers, the first for others
    paging: Any
    pictures: tuple[Tensor, Tensor] | None  # rows, and their embeddings
    wants_logits: bool
    wanted: tuple[Tensor, Any] | None  # the rows that want logits and their paging, if only some do


class Decoder:
    def __init__(
        self,
        spec: DecoderSpec,
        weights: Weights,
        ops: Ops,
        all_reduce: Callable[[Tensor], None],
        context: RunnerContext,
    ) -> None:
        self._weights = weights
        self._ops = ops
        self._all_reduce = all_reduce
        self._keeps_residual = context.group.rank == 0  # so that the ranks' sum holds it once
        self._progress = context.progress
        self._first_token = spec.shard(context.group.rank, context.group.size).vocab.start
        self._embedding_scale = spec.embedding_scale
        self._rotations = [_Rotation(rope) for rope in dict.fromkeys([spec.rope, spec.sliding_rope])]

    def prepare(self, batch: Batch, upload: Upload) -> Step:
        rows = Rows(batch.positions, batch.starts, batch.block_tables)
        pictures = wanted = None
        if batch.embedded_rows is not None and batch.embeddings is not None:
            pictures = upload(batch.embedded_rows), upload(batch.embeddings)
        if 0 < len(batch.logit_rows) < len(batch.tokens):
            wanted = upload(batch.logit_rows), self._ops.page(rows.select(batch.logit_rows), upload)
        ids, rotations = upload(batch.tokens - self._first_token), [upload(each.of(batch)) for each in self._rotations]
        return Step(ids, rotations, self._ops.page(rows, upload), pictures, len(batch.logit_rows) > 0, wanted)

    def run(self, step: Step, caches: list[LayerCache]) -> Tensor | None:
        """Write the rows' KV. Return the logits of this rank's part of the vocabulary, if any rows want them."""
        ops, weights, paging = self._ops, self._weights, step.paging
        is_large = step.ids.shape[0] >= LARGE_STEP_ROWS
        hidden = ops.embed(weights.embedding, step.ids, self._embedding_scale)
        self._all_reduce(hidden)
        if step.pictures:
            ops.wait()
            hidden = paddle.scatter(hidden, *step.pictures)
        for layer, cache in zip(weights.layers, caches, strict=True):
            qkv = ops.project(hidden, layer.attention_norm, layer.qkv)
            queries = ops.store_kv(qkv, layer.head_norms, step.rotations[-1 if layer.slides else 0], paging, cache)
            ops.then(self._progress)
            if layer is weights.layers[-1] and (step.wanted or not step.wants_logits):
                # All the KV is written, so the rest of the work serves only the logits.
                ops.wait()
                if not step.wanted:
                    return None
                wanted, paging = step.wanted
                hidden, queries = paddle.gather(hidden, wanted), paddle.gather(queries, wanted)
            attended = ops.attend(queries, paging, cache, layer.slides)
            hidden = self._add_branch(hidden, self._keeps_residual, attended, layer.output, layer.attention_post_norm)
            if is_large:
                ops.then(self._progress)
            hidden = self._add_mlp(hidden, layer, is_large)
        logits = ops.project(hidden, weights.final_norm, weights.lm_head)
        ops.wait()
        return logits

    def _add_mlp(self, hidden: Tensor, layer: Layer, is_large: bool) -> Tensor:
        ops, dense, experts, keeps = self._ops, layer.dense, layer.experts, self._keeps_residual
        activated = ops.project_gated(hidden, layer.mlp_norm, dense.gate, dense.up) if dense else None
        if experts:  # Only now, since it may write over what the dense MLP reads.
            hidden, keeps = ops.mix_experts(hidden, layer.mlp_norm, experts, keeps), True
        if is_large:
            ops.then(self._progress)
        if dense and activated is not None:
            return self._add_branch(hidden, keeps, activated, dense.down, layer.mlp_post_norm)
        self._all_reduce(hidden)
        return hidden

    def _add_branch(self, hidden: Tensor, keeps: bool, x: Tensor, linear: Linear, post_norm: Tensor | None) -> Tensor:
        """`keeps` says whether `hidden` is part of this rank's share of the sum."""
        if post_norm is None:
            hidden = self._ops.project_into(x, linear, hidden, keeps)
            self._all_reduce(hidden)
            return hidden
        branch = self._ops.project_into(x, linear, None, False)
        self._all_reduce(branch)
        return self._ops.add_normed(branch, post_norm, hidden)


class _Rotation:
    def __init__(self, rope: Rope) -> None:
        self._frequencies, self._axes = np.array(rope.frequencies, np.float32), np.array(rope.axes)
        self._gain = np.float32(rope.gain)

    def of(self, batch: Batch) -> NDArray[np.float32]:
        grid = batch.grid_positions
        positions = batch.positions[:, None] if grid is None else grid[self._axes].T
        angles = np.ascontiguousarray(positions, np.float32) * self._frequencies  # rounded as in training
        return np.concatenate([np.cos(angles) * self._gain, np.sin(angles) * self._gain], axis=1)
