"""The real model, with steps that run on after their launch, as a card's do."""

import logging
from collections import deque
from dataclasses import replace

import numpy as np

from tests.cluster.gated_paddle import GatedPaddleRunner

log = logging.getLogger(__name__)


class OverlappingRunner(GatedPaddleRunner):
    """A step runs as late as it may: when it is finished. So it would write to any block that was reused meanwhile."""

    overlaps = True

    def __init__(self, context):
        super().__init__(context)
        self._launched, self._ids, self._has_overlapped = deque(), np.zeros(0, np.float32), False

    def launch(self, batch, draws):
        assert len(self._launched) < 2
        self._launched.append((replace(batch, tokens=batch.tokens.copy()), draws))
        return self._finish_oldest

    def _finish_oldest(self):
        batch, draws = self._launched.popleft()
        awaited = batch.tokens < 0
        batch.tokens[awaited] = self._ids[-1 - batch.tokens[awaited]].clip(0)
        if awaited.any() and not self._has_overlapped:
            self._has_overlapped = True
            log.info("a step was planned before its tokens were known")
        drawn = super().launch(batch, draws)()
        self._ids = drawn.ids.astype(np.float32) if drawn else np.zeros(len(batch.logit_rows), np.float32)
        self.gated_context.group.all_reduce(self._ids)
        return drawn
