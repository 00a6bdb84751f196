"""`HashRunner` with its KV on a card. It needs no kernel: each step fetches its blocks and sends them back."""

from dataclasses import replace

import numpy as np

from cache_manager.pools.copies import copy_blocks
from cache_manager.pools.interface import Pool
from tests.cluster.runners import Gated, Hash


class CardHash(Hash):
    def attach(self, pool):
        self.card, self.mirror = [Pool(self.context.device, pool)], [Pool("cpu", np.zeros(pool.shape, np.uint8))]
        super().attach(self.mirror[0].array)

    def forward(self, batch):
        copy_blocks(self.card, self.mirror, [(block, block) for block in np.unique(batch.block_tables).tolist()])
        logits = super().forward(batch)
        sequences = np.repeat(np.arange(len(batch.block_tables)), np.diff(batch.starts))
        written = np.unique(batch.block_tables[sequences, batch.positions // self.context.block_size])
        copy_blocks(self.mirror, self.card, [(block, block) for block in written.tolist()])
        return logits


class CardRunner(Gated, CardHash):
    pass


class WideRunner(CardRunner):
    """Its pool would take gigabytes, though it uses only the start of each tile."""

    def __init__(self, context):
        super().__init__(context)
        self.kv_shape = replace(self.kv_shape, head_bytes=4096)
