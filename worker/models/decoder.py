"""One rank's forward pass, for every architecture in spec.py and over either op set."""

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from worker.models.spec import DecoderSpec
from worker.models.weights import Weights
from worker.ops.interface import LayerCache, Linear, Ops, Rows
from worker.ops.upload import upload
from worker.runner import Batch, Group

LARGE_STEP_ROWS = 16  # Such a step reports progress between a layer's matmuls too.


class Decoder:
    def __init__(
        self, spec: DecoderSpec, weights: Weights, ops: Ops, group: Group, progress: Callable[[], None]
    ) -> None:
        self._weights = weights
        self._ops = ops
        self._group = group
        self._progress = progress
        self._first_token = spec.shard(group.rank, group.size).vocab.start
        self._rope_frequencies = np.array(spec.rope_frequencies, np.float32)
        self._rope_axes = np.array(spec.rope_axes)

    def forward(self, batch: Batch, rows: Rows, caches: list[LayerCache]) -> Tensor | None:
        """Write the rows' KV. Return the logits of this rank's part of the vocabulary, if any rows want them."""
        ops, weights = self._ops, self._weights
        tokens, logit_rows = batch.tokens, batch.logit_rows
        is_large = len(tokens) >= LARGE_STEP_ROWS
        rotation = self._rotation(batch)
        hidden = self._sum_over_ranks(ops.embed(weights.embedding, tokens - self._first_token))
        if batch.embedded_rows is not None and batch.embeddings is not None:
            ops.wait()
            hidden = paddle.scatter(hidden, upload(batch.embedded_rows), upload(batch.embeddings))
        for layer, cache in zip(weights.layers, caches, strict=True):
            qkv = ops.project(hidden, layer.attention_norm, layer.qkv)
            queries = ops.store_kv(qkv, layer.head_norms, rotation, rows, cache)
            ops.then(self._progress)
            if layer is weights.layers[-1] and len(logit_rows) < len(tokens):
                # All the KV is written, so the rest of the work serves only the logits.
                ops.wait()
                if not len(logit_rows):
                    return None
                wanted = upload(logit_rows)
                hidden, queries = paddle.gather(hidden, wanted), paddle.gather(queries, wanted)
                rows = rows.select(logit_rows)
            hidden = self._add_residual(hidden, ops.attend(queries, rows, cache), layer.output)
            if is_large:
                ops.then(self._progress)
            activated = ops.project_gated(hidden, layer.mlp_norm, layer.gate, layer.up)
            if is_large:
                ops.then(self._progress)
            hidden = self._add_residual(hidden, activated, layer.down)
        logits = ops.project(hidden, weights.final_norm, weights.lm_head)
        ops.wait()
        return logits

    def _rotation(self, batch: Batch) -> Tensor:
        grid = batch.grid_positions
        positions = batch.positions[:, None] if grid is None else grid[self._rope_axes].T
        angles = np.ascontiguousarray(positions, np.float32) * self._rope_frequencies  # rounded as in training
        return upload(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))

    def _add_residual(self, hidden: Tensor, x: Tensor, linear: Linear) -> Tensor:
        # Only rank 0 keeps the residual in its share, so that the sum holds it once.
        return self._sum_over_ranks(self._ops.project_into(x, linear, hidden, self._group.rank == 0))

    def _sum_over_ranks(self, share: Tensor) -> Tensor:
        if self._group.size > 1:
            self._ops.then(partial(self._group.all_reduce, np.asarray(np.from_dlpack(share), np.float32)))
        return share
