"""A step's plan as one flat array, which rank 0 sends to the others, and as the `Batch` that a runner takes."""

from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ipc.pictures import Picture
from worker.runner import Batch
from worker.sequence import Chunk

_PARTS = 8  # The array starts with the length of each.


def pack(chunks: list[Chunk]) -> NDArray[np.int32]:
    tokens: list[int] = []
    starts = [0]
    embedded_rows: list[int] = []
    embeddings = []
    for chunk in chunks:
        for held in chunk.sequence.held:
            picture, start = held.picture, chunk.start
            if (first := max(start, picture.start)) < (end := min(chunk.end, picture.end)):
                assert held.embeddings is not None
                embedded_rows += range(len(tokens) + first - start, len(tokens) + end - start)
                embeddings.append(held.embeddings[first - picture.end :][: end - first].ravel().view(np.int32))
        tokens += chunk.tokens
        tokens += chunk.drafts
        starts.append(len(tokens))
    edges = np.array(starts, np.int32)
    rows, heights = np.arange(len(tokens), dtype=np.int32), edges[1:] - edges[:-1]
    positions = rows + (np.array([chunk.start for chunk in chunks], np.int32) - edges[:-1]).repeat(heights)
    logit_rows = rows[rows >= (edges[1:] - [chunk.logit_rows for chunk in chunks]).repeat(heights)]
    numbers = (np.asarray(each, np.int32) for each in (tokens, logit_rows, embedded_rows))
    parts = [*numbers, positions, edges, _tables(chunks), _grid_of_step(chunks, positions)]
    lengths = np.array([*map(len, parts), sum(map(len, embeddings))], np.int32)
    return np.concatenate([lengths, *parts, *embeddings])


def unpack(plan: NDArray[np.int32]) -> Batch:
    parts = (plan[start:end] for start, end in pairwise(accumulate(plan[:_PARTS].tolist(), initial=_PARTS)))
    tokens, logit_rows, embedded_rows, positions, starts, tables, grid, embeddings = parts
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
    """Rotary positions in time, down and across, as `[3, end - start]`.

    A picture's tokens share one time, and count rows and columns from that number. The text after a picture goes on
    from that number plus the picture's longer side.
    """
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


def _tables(chunks: list[Chunk]) -> NDArray[np.int32]:
    """Flat, and padded with zeros, which name the scratch block."""
    tables = [chunk.sequence.blocks.tobytes() for chunk in chunks]
    width = max(map(len, tables))
    return np.frombuffer(b"".join([table.ljust(width, b"\0") for table in tables]), np.int32)


def _grid_of_step(chunks: list[Chunk], positions: NDArray[np.int32]) -> NDArray[np.int32]:
    """Flat, and empty if it would say no more than `positions`."""
    seeing = [chunk.sequence.placed.pictures for chunk in chunks if chunk.sequence.may_wait]
    if any(picture.grid_width for pictures in seeing for picture in pictures):
        grid = np.hstack([grid_positions(c.sequence.placed.pictures, c.start, c.end + len(c.drafts)) for c in chunks])
        if (grid != positions).any():
            return grid.ravel()
    return np.empty(0, np.int32)
