"""A runner that computes and samples nothing, for host_work.py."""

import os
import time

import numpy as np

from worker.draws import Drawn
from worker.runner import KVShape
from worker.stepping import Stepper


class IdleRunner(Stepper):
    description = "nothing"
    working_bytes = 0
    kv_shape = KVShape(1, 1, 0, 1, 1, "none")

    def __init__(self, context):
        self._log = os.open(os.environ["STEP_LOG"], os.O_WRONLY | os.O_APPEND)
        self._vocab_size, self._last = context.config["vocab_size"], 0

    def attach(self, pool):
        pass

    def launch(self, batch, draws):
        """Logs the step's sequences, its rows, and the loop's CPU time since the last step."""
        os.write(
            self._log, b"%d %d %.7f\n" % (len(batch.block_tables), len(batch.tokens), time.thread_time() - self._last)
        )
        drawn = Drawn.empty(draws) if draws else None
        if drawn:
            drawn.ids[:] = np.random.default_rng().integers(3, self._vocab_size, len(drawn.ids))
        time.sleep(0.05)  # as a device would, which lets the launcher keep up
        self._last = time.thread_time()
        return lambda: drawn
