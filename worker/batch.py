"""A step's plan as one flat array, which rank 0 sends to the others, and as the `Batch` that a runner takes."""

import numpy as np
from numpy.typing import NDArray

from ipc.kv import SCRATCH_BLOCK
from worker.runner import Batch
from worker.scheduler import Chunk


def pack(chunks: list[Chunk]) -> NDArray[np.int32]:
    tokens: list[int] = []
    positions: list[int] = []
    starts, logit_rows = [0], []
    tables: list[int] = []
    width = max(len(chunk.sequence.blocks) for chunk in chunks)
    for chunk in chunks:
        sequence = chunk.sequence
        tokens += sequence.tokens[sequence.computed : chunk.end]
        positions += range(sequence.computed, chunk.end)
        starts.append(len(tokens))
        tables += sequence.blocks + [SCRATCH_BLOCK] * (width - len(sequence.blocks))
        if chunk.samples:
            logit_rows.append(len(tokens) - 1)
    return np.array([len(tokens), len(chunks), width, *tokens, *positions, *starts, *tables, *logit_rows], np.int32)


def unpack(plan: NDArray[np.int32]) -> Batch:
    rows, sequences, width = plan[:3].tolist()
    starts = 3 + 2 * rows
    tables = starts + sequences + 1
    logit_rows = tables + sequences * width
    return Batch(
        tokens=plan[3 : 3 + rows],
        positions=plan[3 + rows : starts],
        starts=plan[starts:tables],
        block_tables=plan[tables:logit_rows].reshape(sequences, width),
        logit_rows=plan[logit_rows:],
    )
