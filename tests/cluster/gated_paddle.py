"""The real model, with the gates of `runners`."""

from tests.cluster.runners import Gated
from worker.paddle_runner import PaddleRunner


class GatedPaddleRunner(Gated, PaddleRunner):
    def launch(self, batch, draws):
        finish = super().launch(batch, draws)
        if not self._card_sampler:
            return finish  # It has gone through `forward`.
        position, width = int(batch.positions.max()), len(batch.block_tables)

        def gated():
            drawn = finish()
            self.after_step(position, width)
            return drawn

        return gated
