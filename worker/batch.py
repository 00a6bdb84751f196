"""A step's plan as one flat array, which rank 0 sends to the others, and as the `Batch` that a runner takes."""

from itertools import accumulate, chain, pairwise

import numpy as np
from numpy.typing import NDArray

from ipc.kv import SCRATCH_BLOCK
from ipc.pictures import Picture
from worker.runner import Batch
from worker.sequence import Chunk

_PARTS = 8  # The array starts with the length of each.


def pack(chunks: list[Chunk]) -> NDArray[np.int32]:
    tokens: list[int] = []
    positions: list[int] = []
    starts = [0]
    tables: list[int] = []
    logit_rows: list[int] = []
    embedded_rows: list[int] = []
    embeddings = []
    width = max(len(chunk.sequence.blocks) for chunk in chunks)
    for chunk in chunks:
        sequence, start = chunk.sequence, chunk.sequence.computed
        for held in sequence.held:
            picture = held.picture
            if (first := max(start, picture.start)) < (end := min(chunk.end, picture.end)):
                assert held.embeddings is not None
                embedded_rows += range(len(tokens) + first - start, len(tokens) + end - start)
                embeddings.append(held.embeddings[first - picture.end :][: end - first].ravel().view(np.int32))
        tokens += sequence.tokens[start : chunk.end]
        positions += range(start, chunk.end)
        starts.append(len(tokens))
        tables += sequence.blocks + [SCRATCH_BLOCK] * (width - len(sequence.blocks))
        logit_rows += range(len(tokens) - chunk.logit_rows, len(tokens))
    grid = _grid_of_step(chunks, positions)
    lists = (tokens, positions, starts, tables, logit_rows, embedded_rows)
    lengths = [*map(len, lists), len(grid), sum(map(len, embeddings))]
    numbers = np.fromiter(chain(lengths, *lists), np.int32)
    return np.concatenate([numbers, grid, *embeddings])


def unpack(plan: NDArray[np.int32]) -> Batch:
    parts = (plan[start:end] for start, end in pairwise(accumulate(plan[:_PARTS].tolist(), initial=_PARTS)))
    tokens, positions, starts, tables, logit_rows, embedded_rows, grid, embeddings = parts
    return Batch(
        tokens=tokens,
        positions=positions,
        starts=starts,
        block_tables=tables.reshape(len(starts) - 1, -1),
        logit_rows=logit_rows,
        embedded_rows=embedded_rows if len(embedded_rows) else None,
        embeddings=embeddings.view(np.float32).reshape(len(embedded_rows), -1) if len(embedded_rows) else None,
        grid_positions=grid.reshape(3, -1) if len(grid) else None,
    )


def grid_positions(pictures: list[Picture], start: int, end: int) -> NDArray[np.int32]:
    """`[3, end - start]`. A picture's tokens share one time, and count down and across from it. What follows a picture
    goes on after the longer of its sides."""
    grid = np.tile(np.arange(start, end, dtype=np.int32), (3, 1))
    saved = 0
    for picture in pictures:
        if width := picture.grid_width:
            if (first := max(start, picture.start)) < (last := min(end, picture.end)):
                inside = grid[:, first - start : last - start]
                inside[:] = picture.start - saved
                inside[1:] += np.divmod(np.arange(first - picture.start, last - picture.start, dtype=np.int32), width)
            length = picture.end - picture.start
            saving = length - max(length // width, width)
            grid[:, max(picture.end - start, 0) :] -= saving
            saved += saving
    return grid


def _grid_of_step(chunks: list[Chunk], positions: list[int]) -> NDArray[np.int32]:
    """Flat, and empty if it would say no more than `positions`."""
    if any(picture.grid_width for chunk in chunks for picture in chunk.sequence.placed.pictures):
        grid = np.hstack([grid_positions(c.sequence.placed.pictures, c.sequence.computed, c.end) for c in chunks])
        if (grid != positions).any():
            return grid.ravel()
    return np.empty(0, np.int32)
