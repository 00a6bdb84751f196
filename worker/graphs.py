"""Decode steps replayed from captured graphs. Nothing here knows a device.

A graph repeats its recorded operations on the recorded addresses. So each size of batch has buffers of its own, which
never move or change shape, and a step is padded to the next size and written into them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ipc.kv import SCRATCH_BLOCK
from worker.runner import Batch

Buffer = TypeVar("Buffer")  # an array on the device
Result = TypeVar("Result")


class Recorder(Protocol[Buffer]):
    """What a device must do to have graphs."""

    def upload(self, array: NDArray[Any]) -> Buffer: ...

    def overwrite(self, buffer: Buffer, array: NDArray[Any]) -> Buffer:
        """Change a buffer's content in place, and return it."""

    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        """Record what `run` does on the device. The returned function repeats that, and never calls `run`."""


Prepare = Callable[[Batch, Callable[[NDArray[Any]], Buffer]], Callable[[], Result]]
"""Sends all of a step's inputs through the given upload function, and returns the rest of the step. Batches of one
shape must give uploads of the same shapes, in the same order."""


def capture_sizes(most: int) -> list[int]:
    """Ascending. Each size from 16 on is at most half as large again as the one before, which bounds the padding."""
    sizes = {1, 2, 4, 8} | {base << shift for base in (16, 24) for shift in range(most.bit_length())}
    return [*sorted(size for size in sizes if size < most), most]


def is_decode(batch: Batch) -> bool:
    return batch.embeddings is None and len(batch.tokens) == len(batch.block_tables) == len(batch.logit_rows)


@dataclass(frozen=True)
class _Graph(Generic[Buffer, Result]):
    batch: Batch
    buffers: list[Buffer]
    replay: Callable[[], Result]


class DecodeGraphs(Generic[Buffer, Result]):
    def __init__(
        self, recorder: Recorder[Buffer], prepare: Prepare[Buffer, Result], most_rows: int, table_width: int
    ) -> None:
        """Capture every size. The pool must be mapped already, as its address is recorded too."""
        self._recorder, self._prepare = recorder, prepare
        # The largest goes first, so that the others can reuse its working memory.
        self._graphs = [self._capture(size, table_width) for size in reversed(capture_sizes(most_rows))][::-1]

    def replay(self, batch: Batch) -> Result | None:
        """The step's result, with the padding's rows after its own. None if the step must run eagerly."""
        graph = next((graph for graph in self._graphs if len(graph.batch.tokens) >= len(batch.tokens)), None)
        if graph is None or not is_decode(batch):
            return None
        _fill(graph.batch, batch)
        buffers = iter(graph.buffers)
        self._prepare(graph.batch, lambda array: self._recorder.overwrite(next(buffers), array))
        return graph.replay()

    def _capture(self, size: int, table_width: int) -> _Graph[Buffer, Result]:
        batch, buffers = _padding(size, table_width), []

        def upload(array: NDArray[Any]) -> Buffer:
            buffers.append(self._recorder.upload(array))
            return buffers[-1]

        return _Graph(batch, buffers, self._recorder.capture(self._prepare(batch, upload)))


def _padding(size: int, table_width: int) -> Batch:
    """Each row is the first token of a sequence of its own, in the block that is never leased."""
    return Batch(
        tokens=np.zeros(size, np.int32),
        positions=np.zeros(size, np.int32),
        starts=np.arange(size + 1, dtype=np.int32),
        block_tables=np.full((size, table_width), SCRATCH_BLOCK, np.int32),
        logit_rows=np.arange(size, dtype=np.int32),
        grid_positions=np.zeros((3, size), np.int32),
    )


def _fill(static: Batch, batch: Batch) -> None:
    """The rows past the batch's become padding again: an earlier step's would write into blocks now leased anew."""
    count, width = batch.block_tables.shape
    assert static.grid_positions is not None
    static.tokens[:count], static.tokens[count:] = batch.tokens, 0
    static.positions[:count], static.positions[count:] = batch.positions, 0
    static.block_tables[:count, :width], static.block_tables[count:, 0] = batch.block_tables, SCRATCH_BLOCK
    static.grid_positions[:] = static.positions
    if batch.grid_positions is not None:
        static.grid_positions[:, :count] = batch.grid_positions
