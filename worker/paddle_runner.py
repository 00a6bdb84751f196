"""The built-in runner: the models of worker/models, on Paddle."""

# ruff: noqa: E402
import warnings

warnings.filterwarnings("ignore", "No ccache found")  # Importing Paddle warns of a tool that only its JIT builds use.

import numpy as np
import paddle
from numpy.typing import NDArray

from worker.models.decoder import Decoder
from worker.models.images import with_image_settings
from worker.models.spec import describe, split
from worker.models.stored import map_plan
from worker.models.tower import make_tower
from worker.models.weights import decoder_plan, decoder_weights
from worker.ops.choice import choose_ops, warm_up
from worker.ops.interface import Geometry, LayerCache, Rows
from worker.runner import Batch, RunnerContext

warm_up()  # A spare process imports this module and waits, so a restart does not pay for first calls.


class PaddleRunner:
    def __init__(self, context: RunnerContext) -> None:
        spec, group = describe(context.config), context.group
        shard = spec.shard(group.rank, group.size)
        query_heads, kv_heads = len(shard.query_heads), len(shard.kv_heads)
        geometry = Geometry(query_heads, kv_heads, spec.head_dim, context.block_size, spec.norm_epsilon)
        ops, self.description = choose_ops(geometry, context.threads)
        self.kv_shape = spec.kv_shape(group.rank, group.size)

        rows = context.max_num_batched_tokens
        widths = [spec.hidden_size, (query_heads + 2 * kv_heads) * spec.head_dim, len(shard.intermediate)]
        activations = 2 * rows * sum(widths)
        logits = context.max_num_seqs * spec.vocab_size * (1 if group.size == 1 else 3)  # shares, gathered, joined
        self.working_bytes = 4 * (activations + logits) + ops.scratch_bytes(rows, max(widths), context.max_model_len)

        plan = decoder_plan(spec, group.rank, group.size)
        if spec.vision:
            self._tower = make_tower(spec, with_image_settings(context.model_path, context.config))
            self.picture_bytes = self._tower.picture_bytes  # With this, the runner is an `Encoder`.
            if group.rank == 0:
                plan |= self._tower.plan
                self.working_bytes += self._tower.working_bytes(ops)

        self._ops, self._stored, self._progress = ops, map_plan(plan, ops, context), context.progress
        self._group = group
        self._block_size = context.block_size
        self._vocab_shares = [len(share) for share in split(range(spec.vocab_size), group.size)]
        self._decoder = Decoder(spec, decoder_weights(spec, self._stored), ops, group, context.progress)
        self._caches: list[LayerCache] = []

    def attach(self, pool: NDArray[np.uint8]) -> None:
        self._caches = [
            LayerCache(paddle.from_dlpack(keys), paddle.from_dlpack(values)) for keys, values in pool.view(np.int16)
        ]

    def forward(self, batch: Batch) -> NDArray[np.float32]:
        rows = Rows(*(np.ascontiguousarray(a, np.int32) for a in (batch.positions, batch.starts, batch.block_tables)))
        rows.check(self._block_size, blocks=self._caches[0].keys.shape[0])
        share = self._decoder.forward(batch, rows, self._caches)
        if share is None:
            return np.empty((0, sum(self._vocab_shares)), np.float32)
        logits = np.asarray(np.from_dlpack(share), np.float32)
        return logits if self._group.size == 1 else self._join_shares(logits)

    def encode(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        return self._tower.encode(pixels, self._stored, self._ops, self._progress)

    def _join_shares(self, share: NDArray[np.float32]) -> NDArray[np.float32]:
        missing = self._vocab_shares[0] - share.shape[1]
        shares = self._group.gather(np.pad(share, ((0, 0), (0, missing))) if missing else share)
        if self._group.rank > 0:
            return share
        return np.concatenate([s[:, :width] for s, width in zip(shares, self._vocab_shares, strict=True)], axis=1)
