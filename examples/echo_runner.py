"""A model runner that needs only numpy. It predicts that the text will go on as it did the last time.

    cd examples && paddock serve ../tests/data/models/tiny-llama --runner echo_runner:EchoRunner

The model's folder supplies the tokenizer and `vocab_size`. Like a real model, this one sees only a step's new tokens,
and remembers the earlier ones through the KV pool: so prefix caching, hand-offs and restarts all work with it.
"""

import numpy as np
from numpy.typing import NDArray

from worker.runner import Batch, KVShape, RunnerContext


class EchoRunner:
    description = "the echo example"
    working_bytes = 1 << 20
    # One layer with one head, whose "key" is a token's id. Every rank keeps a copy of that head.
    kv_shape = KVShape(layers=1, total_heads=1, first_head=0, heads=1, head_bytes=4, layout="int32 token ids")

    def __init__(self, context: RunnerContext) -> None:
        self._context = context

    def attach(self, pool: NDArray[np.uint8]) -> None:
        self._keys = pool[0, 0, :, 0].view(np.int32)  # [block, slot]

    def forward(self, batch: Batch) -> NDArray[np.float32]:
        block_size = self._context.block_size
        sequence_of_row = np.repeat(np.arange(len(batch.block_tables)), np.diff(batch.starts))
        blocks = batch.block_tables[sequence_of_row, batch.positions // block_size]
        self._keys[blocks, batch.positions % block_size] = batch.tokens
        self._context.progress()

        logits = np.zeros((len(batch.logit_rows), self._context.config["vocab_size"]), np.float32)
        for scores, row in zip(logits, batch.logit_rows, strict=True):
            text = self._keys[batch.block_tables[sequence_of_row[row]]].reshape(-1)[: batch.positions[row] + 1]
            earlier = np.flatnonzero(text[:-1] == text[-1])
            scores[text[earlier[-1] + 1] if len(earlier) else text[0]] = 20
        return logits
