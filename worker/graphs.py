"""Decode steps replayed from captured graphs. Nothing here knows a device.

A graph repeats its recorded operations on the recorded addresses. So each size of batch has buffers of its own, which
never move or change shape, and a step is padded to the next size and written into them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ipc.errors import CaptureFailed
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
    one_row_each = batch.starts.tolist() == [*range(len(batch.starts))]
    return one_row_each and batch.embeddings is None and len(batch.logit_rows) == len(batch.tokens)


@dataclass(frozen=True)
class _Graph(Generic[Buffer, Result]):
    buffers: list[Buffer]
    replay: Callable[[], Result]


class DecodeGraphs(Generic[Buffer, Result]):
    def __init__(
        self, recorder: Recorder[Buffer], prepare: Prepare[Buffer, Result], most_rows: int, table_width: int
    ) -> None:
        """Capture every size. The pool must be mapped already, as its address is recorded too."""
        self._recorder, self._prepare, self._table_width = recorder, prepare, table_width
        # The largest goes first, so that the others can reuse its working memory.
        self._graphs = {size: self._capture(size) for size in reversed(capture_sizes(most_rows))}

    def replay(self, batch: Batch) -> Result | None:
        """The step's result, with the padding's rows after its own. None if the step must run eagerly."""
        size = min((size for size in self._graphs if size >= len(batch.tokens)), default=None)
        if size is None or not is_decode(batch):
            return None
        graph = self._graphs[size]
        buffers = iter(graph.buffers)
        self._prepare(self._pad(batch, size), lambda array: self._recorder.overwrite(next(buffers), array))
        return graph.replay()

    def _capture(self, size: int) -> _Graph[Buffer, Result]:
        buffers = []

        def upload(array: NDArray[Any]) -> Buffer:
            buffers.append(self._recorder.upload(array))
            return buffers[-1]

        run = self._prepare(self._pad(None, size), upload)
        try:
            return _Graph(buffers, self._recorder.capture(run))
        except Exception as error:  # The device is left in mid-capture, so only a new process can do without graphs.
            raise CaptureFailed(f"{type(error).__name__}: {error}") from error

    def _pad(self, batch: Batch | None, size: int) -> Batch:
        """A padding row is the first token of a sequence of its own, in the block that is never leased."""
        tokens, positions, grid = np.zeros(size, np.int32), np.zeros(size, np.int32), np.zeros((3, size), np.int32)
        tables = np.full((size, self._table_width), SCRATCH_BLOCK, np.int32)
        if batch is not None:
            count, width = batch.block_tables.shape
            tokens[:count], positions[:count] = batch.tokens, batch.positions
            tables[:count, :width] = batch.block_tables
            grid[:, :count] = batch.positions if batch.grid_positions is None else batch.grid_positions
        starts = np.arange(size + 1, dtype=np.int32)
        return Batch(tokens, positions, starts, tables, logit_rows=starts[:-1], grid_positions=grid)
