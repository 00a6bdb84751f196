"""The built-in runner with a clock on its native kernels, for steps.py."""

import os
import time

from worker.paddle_runner import PaddleRunner

LOG_VARIABLE = "STEP_LOG"  # the file that gets each step's start, and its seconds in kernels and in sampling


class TimedKernels:
    def __init__(self, kernels):
        self.seconds = 0
        for name in dir(kernels):
            if not name.startswith("_"):
                setattr(self, name, getattr(kernels, name))
        self.run = self.counted(kernels.run, +1)

    def counted(self, function, sign):
        def timed(*arguments):
            began = time.monotonic()
            function(*arguments)
            self.seconds += sign * (time.monotonic() - began)

        return timed


class TimedRunner(PaddleRunner):
    def __init__(self, context):
        super().__init__(context)
        ops = self._backend.ops
        ops._kernels = self._timed = TimedKernels(ops._kernels)
        # The kernels' queue calls this, but it is Python, and so counts as outside.
        self._decoder._progress = self._timed.counted(context.progress, -1)
        self._log = os.open(os.environ[LOG_VARIABLE], os.O_WRONLY | os.O_APPEND)

    def forward(self, batch):
        logits = super().forward(batch)
        self._forward_ended = time.monotonic()
        return logits

    def launch(self, batch, draws):
        began, self._timed.seconds = time.monotonic(), 0
        finish = super().launch(batch, draws)
        sampling = time.monotonic() - self._forward_ended
        os.write(self._log, b"%.7f %.7f %.7f\n" % (began, self._timed.seconds, sampling))
        return finish
