"""What the step loop asks of a runner: each sequence's next tokens. This is not public; runner.py is."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from worker.draws import Drawn, Draws
from worker.runner import Batch, Runner
from worker.sampler import sample

Finish = Callable[[], Drawn | None]
Sampler = Callable[[NDArray[np.float32], Draws], Drawn]
MOST_SPECULATING_ROWS = 32  # A step with drafts has no more, and all of them want logits.


class Stepper(ABC):
    overlaps = False
    """Whether a step runs on after `launch` returns. Then the next may be launched before this one is finished, and a
    negative token `-1 - row` in it stands for what this one draws for that row of logits."""

    is_exact = False  # whether a row's logits are the same bit for bit, whatever else is in its step

    @abstractmethod
    def launch(self, batch: Batch, draws: Draws | None) -> Finish:
        """Begin a step. The result waits until its KV is written, and gives its tokens. Steps finish in order.

        Only rank 0 has `draws` and gets tokens, and only if some row wants logits.
        """


class HostSampling(Stepper):
    """For a runner that has only `forward`."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        self._runner, self._vocab_size = runner, vocab_size

    def launch(self, batch: Batch, draws: Draws | None) -> Finish:
        return sample_on_host(sample, self._runner.forward(batch), draws, self._vocab_size)


def sample_on_host(sampler: Sampler, logits: NDArray[np.float32], draws: Draws | None, vocab_size: int) -> Finish:
    """End a step whose `forward` has returned."""
    if not draws:
        return lambda: None
    if (shape := list(np.shape(logits))) != [len(draws.rows), vocab_size]:
        raise ValueError(
            f"the runner's forward gave logits of shape {shape}, but must give {[len(draws.rows), vocab_size]}: "
            "a row for each of batch.logit_rows, as wide as vocab_size in config.json"
        )
    drawn = sampler(np.ascontiguousarray(logits, np.float32), draws)
    return lambda: drawn
