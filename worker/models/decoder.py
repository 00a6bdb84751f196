"""One rank's forward pass, for every architecture in spec.py and over any op set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from worker.models.spec import DecoderSpec
from worker.models.weights import Weights
from worker.ops.interface import LayerCache, Linear, Ops, Rows, Upload
from worker.runner import Batch, RunnerContext

LARGE_STEP_ROWS = 16  # Such a step reports progress between a layer's matmuls too.


@dataclass(frozen=True)
class Step:
    """A batch on the device. Running it uploads nothing more, so it never waits for a card and can be captured."""

    ids: Tensor  # within this rank's part of the vocabulary
    rotation: Tensor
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
        self._rank = context.group.rank
        self._progress = context.progress
        self._first_token = spec.shard(self._rank, context.group.size).vocab.start
        self._rope_frequencies = np.array(spec.rope_frequencies, np.float32)
        self._rope_axes = np.array(spec.rope_axes)

    def prepare(self, batch: Batch, upload: Upload) -> Step:
        rows = Rows(batch.positions, batch.starts, batch.block_tables)
        pictures = wanted = None
        if batch.embedded_rows is not None and batch.embeddings is not None:
            pictures = upload(batch.embedded_rows), upload(batch.embeddings)
        if 0 < len(batch.logit_rows) < len(batch.tokens):
            wanted = upload(batch.logit_rows), self._ops.page(rows.select(batch.logit_rows), upload)
        ids, rotation = upload(batch.tokens - self._first_token), upload(self._rotation(batch))
        return Step(ids, rotation, self._ops.page(rows, upload), pictures, len(batch.logit_rows) > 0, wanted)

    def run(self, step: Step, caches: list[LayerCache]) -> Tensor | None:
        """Write the rows' KV. Return the logits of this rank's part of the vocabulary, if any rows want them."""
        ops, weights, paging = self._ops, self._weights, step.paging
        is_large = step.ids.shape[0] >= LARGE_STEP_ROWS
        hidden = ops.embed(weights.embedding, step.ids)
        self._all_reduce(hidden)
        if step.pictures:
            ops.wait()
            hidden = paddle.scatter(hidden, *step.pictures)
        for layer, cache in zip(weights.layers, caches, strict=True):
            qkv = ops.project(hidden, layer.attention_norm, layer.qkv)
            queries = ops.store_kv(qkv, layer.head_norms, step.rotation, paging, cache)
            ops.then(self._progress)
            if layer is weights.layers[-1] and (step.wanted or not step.wants_logits):
                # All the KV is written, so the rest of the work serves only the logits.
                ops.wait()
                if not step.wanted:
                    return None
                wanted, paging = step.wanted
                hidden, queries = paddle.gather(hidden, wanted), paddle.gather(queries, wanted)
            hidden = self._add_residual(hidden, ops.attend(queries, paging, cache), layer.output)
            if is_large:
                ops.then(self._progress)
            activated = ops.project_gated(hidden, layer.mlp_norm, layer.gate, layer.up)
            if is_large:
                ops.then(self._progress)
            hidden = self._add_residual(hidden, activated, layer.down)
        logits = ops.project(hidden, weights.final_norm, weights.lm_head)
        ops.wait()
        return logits

    def _rotation(self, batch: Batch) -> NDArray[np.float32]:
        grid = batch.grid_positions
        positions = batch.positions[:, None] if grid is None else grid[self._rope_axes].T
        angles = np.ascontiguousarray(positions, np.float32) * self._rope_frequencies  # rounded as in training
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)

    def _add_residual(self, hidden: Tensor, x: Tensor, linear: Linear) -> Tensor:
        # Only rank 0 keeps the residual in its share, so that the sum holds it once.
        hidden = self._ops.project_into(x, linear, hidden, self._rank == 0)
        self._all_reduce(hidden)
        return hidden
