"""The built-in runner: the models of worker/models, on Paddle."""

# ruff: noqa: E402
import math
import warnings

warnings.filterwarnings("ignore", "No ccache found")  # Importing Paddle warns of a tool that only its JIT builds use.

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from worker.backend import Backend, open_backend, use_device
from worker.card_sampling import join_shares
from worker.draws import Drawn, Draws
from worker.graphs import DecodeGraphs, capture_sizes
from worker.models.decoder import Decoder, Step
from worker.models.decoder_plan import decoder_plan
from worker.models.images import with_image_settings
from worker.models.spec import describe, split
from worker.models.stored import map_plan
from worker.models.tower import make_tower
from worker.models.weights import Weights, decoder_weights
from worker.ops.choice import warm_up
from worker.ops.interface import Geometry, LayerCache, Repeatable, Rows, Samples, Upload
from worker.ops.upload import layer_caches
from worker.repeater import Repeater
from worker.runner import Batch, Group, RunnerContext
from worker.sampler import sample
from worker.stepping import MOST_SPECULATING_ROWS, Finish, Stepper, sample_on_host

use_device("cpu")  # A build for cards would start on the first card, and make a context there.
warm_up()  # A spare process imports this module and waits, so a restart does not pay for first calls.


class PaddleRunner(Stepper):
    """It catches no error of a device: that ends the worker, whose replacement starts with a fresh context."""

    def __init__(
        self, context: RunnerContext, open_backend: Callable[[str, Geometry, int, Group], Backend] = open_backend
    ) -> None:
        spec, group = describe(context.config), context.group
        shard = spec.shard(group.rank, group.size)
        heads = len(shard.query_heads), len(shard.kv_heads)
        geometry = Geometry(*heads, spec.head_dim, context.block_size, spec.norm_epsilon, spec.window, spec.activation)
        self._backend = open_backend(context.device, geometry, context.threads, group)
        self._recorder = self._backend.recorder if context.use_cudagraph else None
        self._graph_rows = min(context.max_num_seqs, context.max_num_batched_tokens)
        self.description = self._backend.description + (", with graphs" if self._recorder else "")
        if spec.quantization:
            self.description += f", on {spec.quantization.name} weights"
        self.is_exact = isinstance(self._backend.ops, Repeatable)  # Only the native kernels are.
        self._sample = self._backend.ops.sample if isinstance(self._backend.ops, Samples) else sample
        self.kv_shape = spec.kv_shape(group.rank, group.size)

        ops, plan, self.working_bytes = self._backend.ops, decoder_plan(spec, group.rank, group.size), 0
        if vision := spec.family.vision:
            self._tower = make_tower(vision, spec.hidden_size, with_image_settings(context.model_path, context.config))
            self.picture_bytes = self._tower.picture_bytes  # With this, the runner is an `Encoder`.
            if group.rank == 0:
                plan |= self._tower.plan
                self.working_bytes = self._tower.working_bytes(ops)

        with self._backend.compiling(plan):
            self._context, self._group, self._stored = context, group, map_plan(plan, spec.quantization, ops, context)
        self._vocab_shares = [len(share) for share in split(range(spec.vocab_size), group.size)]
        weights = decoder_weights(spec, self._stored)
        self.working_bytes += self._steps_bytes(weights, spec.vocab_size)
        self._decoder = Decoder(spec, weights, ops, self._backend.all_reduce, context)
        self._caches: list[LayerCache] = []
        self._graphs: DecodeGraphs[Tensor, Tensor | None] | Repeater | None = None

        make_sampler, most_rows = self._backend.make_sampler, max(context.max_num_seqs, MOST_SPECULATING_ROWS)
        self._card_sampler = make_sampler(most_rows, spec.vocab_size) if make_sampler else None
        self._own_tokens, self._last_logit_rows = shard.vocab, 0
        if self._card_sampler:
            self.overlaps = self._card_sampler.overlaps
            self.working_bytes += self._card_sampler.working_bytes

    def attach(self, pool: Any) -> None:
        self._caches = layer_caches(pool)
        self._blocks = self._caches[0].keys.shape[0]
        if self._recorder:
            table_width = math.ceil(self._context.max_model_len / self._context.block_size)
            self._graphs = DecodeGraphs(self._recorder, self._prepare, self._graph_rows, table_width)
        elif isinstance(self._backend.ops, Repeatable):
            self._graphs = Repeater(self._backend.ops, self._prepare)

    def launch(self, batch: Batch, draws: Draws | None) -> Finish:
        """On a card the logits stay there, so this does not go through `forward`."""
        if not self._card_sampler:
            return sample_on_host(self._sample, self.forward(batch), draws, sum(self._vocab_shares))
        self._enqueue(batch, draws)
        return partial(self._finish, self._card_sampler.end())

    def forward(self, batch: Batch) -> NDArray[np.float32]:
        share = self._enqueue(batch, None)
        self._backend.finish()  # Also with no logits to wait for: the step's blocks are published next.
        self._context.progress()  # A graph reports none.
        if share is None:
            return np.empty((0, sum(self._vocab_shares)), np.float32)
        if isinstance(share, Tensor):
            share = np.asarray(np.from_dlpack(share.astype("float32").cpu()), np.float32)
        logits = share[: len(batch.logit_rows)]
        return logits if self._group.size == 1 else self._join_shares(logits)

    def encode(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        return self._tower.encode(pixels, self._stored, self._backend.ops, self._context.progress)

    def _enqueue(self, batch: Batch, draws: Draws | None) -> Tensor | NDArray[np.float32] | None:
        """Give the device a step. The result will hold this rank's share of the logits, and perhaps rows of padding."""
        Rows(batch.positions, batch.starts, batch.block_tables).check(self._context.block_size, self._blocks)
        if self._card_sampler:  # Its kernels trust these too.
            if batch.tokens.min() < -self._last_logit_rows:
                raise ValueError("a negative token must stand for a row of logits of the last step")
            if draws and len(draws.rows) != len(batch.logit_rows):
                raise ValueError("a step needs one draw for each row of logits")
            self._last_logit_rows = len(batch.logit_rows) if self.overlaps else 0
            self._card_sampler.begin(draws)
        share = self._graphs.replay(batch) if self._graphs else None
        return self._prepare(batch, self._backend.upload)() if share is None else share

    def _finish(self, wait: Finish) -> Drawn | None:
        drawn = wait()
        self._context.progress()  # The ops report theirs as they are enqueued. Only this shows that the card works.
        return drawn

    def _steps_bytes(self, weights: Weights, vocab_size: int) -> int:
        ops, context, ranks, layers = self._backend.ops, self._context, self._group.size, weights.layers
        mlp_width = max(layer.dense.up.outputs if layer.dense else 0 for layer in layers)
        widths = [weights.embedding.inputs, layers[0].qkv.outputs, mlp_width]

        def step_bytes(rows: int) -> int:
            mixture = max(ops.mixture_bytes(rows, layer.experts) if layer.experts else 0 for layer in layers)
            return 4 * 2 * rows * sum(widths) + ops.scratch_bytes(rows, max(widths), context.max_model_len) + mixture

        total = step_bytes(context.max_num_batched_tokens)
        logits = max(context.max_num_seqs, MOST_SPECULATING_ROWS) * vocab_size
        if context.device.startswith("cpu"):
            total += 4 * logits * (1 if ranks == 1 else 3)  # shares, gathered, joined
        else:
            total += (2 + 4) * logits // ranks  # as computed, and widened
            if ranks > 1:
                # The zeros around a share, and the joined rows: in float32, or in bfloat16 and in graphs too.
                total += 2 * 4 * logits
        if self._recorder:  # Graphs have working memory of their own, and each keeps its logits.
            total += step_bytes(self._graph_rows) + 2 * sum(capture_sizes(self._graph_rows)) * weights.lm_head.outputs
        return total

    def _prepare(self, batch: Batch, upload: Upload) -> Callable[[], Tensor | None]:
        return partial(self._run, self._decoder.prepare(batch, upload))

    def _run(self, step: Step) -> Tensor | None:
        """All that a graph captures."""
        sampler, all_reduce = self._card_sampler, self._backend.all_reduce
        if sampler:
            sampler.fill_in(step.ids, self._own_tokens.start)
        share = self._decoder.run(step, self._caches)
        if sampler and share is not None:
            sampler.draw(share, partial(join_shares, self._own_tokens, sum(self._vocab_shares), all_reduce), all_reduce)
        return share

    def _join_shares(self, share: NDArray[np.float32]) -> NDArray[np.float32]:
        missing = self._vocab_shares[0] - share.shape[1]
        shares = self._group.gather(np.pad(share, ((0, 0), (0, missing))) if missing else share)
        if self._group.rank > 0:
            return share
        return np.concatenate([s[:, :width] for s, width in zip(shares, self._vocab_shares, strict=True)], axis=1)
