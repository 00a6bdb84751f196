"""The launches of sampling.cu, on raw addresses, and the layout of what it reads and writes."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.draws import DRAW, EDIT, NONE, Drawn, Draws
from worker.ops.cuda.programs import Load, Program
from worker.ops.interface import Geometry

ROW_WARPS = 32  # A thread block takes a whole row, so it is as large as a card allows.
MOST_BLOCKS = 128  # About as many as a large card runs at once. Each has a workspace.
MOST_ALTERNATIVES = 20  # as the API allows
MOST_TOKENS = 1 << 24  # as in ranking.cu
REQUEST_BYTES = 48


class Buffers(NamedTuple):
    """A number for each array that a graph's launches name: its size, or its address."""

    request: int
    workspace: int
    ids: int
    report: int


def sampling_program(geometry: Geometry) -> Program:
    files = "uniform.cu", "ranking.cu", "sampling.cu"
    return Program.of(geometry, files, WARPS=ROW_WARPS, DRAW_BYTES=DRAW.itemsize, EDIT_BYTES=EDIT.itemsize)


def buffer_sizes(most_rows: int, vocab_size: int) -> Buffers:
    workspace = 8 * vocab_size * min(most_rows, MOST_BLOCKS)
    return Buffers(REQUEST_BYTES, workspace, 4 * most_rows, 4 * most_rows * (1 + 2 * MOST_ALTERNATIVES))


def join_draws(draws: Draws) -> NDArray[np.uint8]:
    """All their arrays as one, which may lie anywhere on the card."""
    return np.concatenate([each.ravel().view(np.uint8) for each in (draws.rows, draws.edits, draws.masks)])


def describe(draws: Draws, address: int) -> NDArray[np.int64]:
    """The `Request` of sampling.cu, for draws that lie joined at that address."""
    if (width := _top_width(draws)) > MOST_ALTERNATIVES:
        raise ValueError(f"a GPU reports at most {MOST_ALTERNATIVES} alternatives to a token, and not {width}")
    edits = address + draws.rows.nbytes
    sizes = len(draws.rows), width, draws.masks.shape[1]
    return np.array([*sizes, address, edits, edits + draws.edits.nbytes], np.int64)


def report_bytes(draws: Draws) -> int:
    """How much of the report these draws fill."""
    is_wanted = (draws.rows["alternatives"] != NONE).any()
    return 4 * len(draws.rows) * (1 + 2 * _top_width(draws)) if is_wanted else 0


def read_drawn(draws: Draws, ids: NDArray[np.uint8], report: NDArray[np.uint8]) -> Drawn:
    """From the starts of those two buffers. It keeps neither."""
    drawn, start = Drawn.empty(draws), 0
    drawn.ids[:] = ids[: drawn.ids.nbytes].view(np.int32)
    for part in (drawn.logprobs, drawn.top_ids, drawn.top_logprobs) if len(report) else ():
        part[:] = report[start : start + part.nbytes].view(part.dtype).reshape(part.shape)
        start += part.nbytes
    return drawn


class SamplingKernels:
    def __init__(self, geometry: Geometry, load: Load) -> None:
        self._program, self._load = sampling_program(geometry), load

    def sample(self, at: Buffers, most_rows: int, logits: int, rows: int, vocab_size: int) -> None:
        """Of these rows of bfloat16 logits, it reads as many as the request has."""
        assert vocab_size <= MOST_TOKENS
        arguments = (at.request, logits, vocab_size, at.workspace, most_rows, at.ids, at.report)
        self._load(self._program)("sample", (min(rows, most_rows, MOST_BLOCKS), 1, 1), arguments)

    def fill_in(self, at: Buffers, tokens: int, count: int, first_token: int) -> None:
        grid = math.ceil(count / (32 * self._program.warps)), 1, 1
        self._load(self._program)("fill_in", grid, (tokens, count, first_token, at.ids))


def _top_width(draws: Draws) -> int:
    return int(draws.rows["alternatives"].max(initial=0))
