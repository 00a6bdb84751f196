"""`--runner tests.emulation.runner:EmulatedGpuRunner` gives a cluster on the CPU a GPU's whole step, with graphs."""

import logging

import pytest

from tests.cluster.gated_paddle import GatedPaddleRunner
from tests.cluster.replayer import ReplayingRunner
from tests.emulation.backends import open_gpu, supply_bfloat16
from worker.ops.cuda import kernels, sampling

log = logging.getLogger(__name__)


class _Emulated(ReplayingRunner):
    def __init__(self, context):
        supply_bfloat16(pytest.MonkeyPatch())
        kernels.MOST_PARTS, sampling.ROW_WARPS = 2, 2  # An emulated warp is slow, even with nothing to do.
        super().__init__(context, open_gpu)


class EmulatedGpuRunner(GatedPaddleRunner, _Emulated):
    _has_overlapped = False

    def launch(self, batch, draws):
        if batch.tokens.min() < 0 and not self._has_overlapped:
            self._has_overlapped = True
            log.info("a step was planned before its tokens were known")
        return super().launch(batch, draws)
