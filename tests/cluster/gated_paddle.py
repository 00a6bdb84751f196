"""The real model, with the gates of `runners`."""

from tests.cluster.runners import Gated
from worker.paddle_runner import PaddleRunner


class GatedPaddleRunner(Gated, PaddleRunner):
    pass
