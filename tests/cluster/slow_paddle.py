"""The real model, as slow as a large one would be beside a tiny draft model. Otherwise no draft would pay."""

import time

from tests.cluster.gated_paddle import GatedPaddleRunner
from tests.cluster.runners import wait_at_gate


class SlowPaddleRunner(GatedPaddleRunner):
    """Its gate `draft` holds a step that has written the KV of a draft."""

    def forward(self, batch):
        time.sleep(0.015)
        logits = super().forward(batch)
        if len(batch.logit_rows) > len(batch.block_tables):
            wait_at_gate(self.gated_context, "draft", int(batch.positions.max()))
        return logits
