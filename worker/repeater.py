"""Reruns the last step's recorded ops if a decode step has the same shape. That saves about a tenth of a CPU's step.

Unlike graphs.py, this pads nothing: a CPU would pay for each padding row, and recording costs it no more than a step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from worker.graphs import Prepare
from worker.ops.interface import Repeatable
from worker.ops.upload import overwrite, upload
from worker.runner import Batch


@dataclass(frozen=True)
class _Recording:
    shape: tuple[int, ...]  # the rows, and the block tables' shape: those fix the shape of every input
    inputs: list[Tensor]
    logits: NDArray[np.float32]  # a view of the ops' result
    repeat: Callable[[], None]


class Repeater:
    def __init__(self, ops: Repeatable, prepare: Prepare[Tensor, Tensor | None]) -> None:
        self._ops, self._prepare = ops, prepare
        self._last: _Recording | None = None

    def replay(self, batch: Batch) -> NDArray[np.float32] | None:
        """The step's logits, or None if it is no decode step, with or without drafts, and has not run."""
        if batch.embeddings is not None or len(batch.logit_rows) < len(batch.tokens):
            self._last = None  # It would keep alive the working memory that a larger step outgrows.
            return None
        if self._last and self._last.shape == _shape(batch):
            inputs = iter(self._last.inputs)
            self._prepare(batch, lambda array: overwrite(next(inputs), array))
            self._last.repeat()
        else:
            self._last = self._record(batch)
        return self._last.logits

    def _record(self, batch: Batch) -> _Recording:
        inputs = []

        def keep(array: NDArray[Any]) -> Tensor:
            inputs.append(upload(array))
            return inputs[-1]

        logits, repeat = self._ops.record(self._prepare(batch, keep))
        assert logits is not None
        return _Recording(_shape(batch), inputs, np.asarray(np.from_dlpack(logits), np.float32), repeat)


def _shape(batch: Batch) -> tuple[int, ...]:
    return len(batch.tokens), *batch.block_tables.shape
