"""The sampler of an XPU: worker/sampler.py in Paddle's ops, for many rows at once. The host gives the random numbers.

Nothing here relies on how a kernel orders equal values or treats NaN, as the card's library does not say. Indices are
float32, which is exact for any vocabulary, and for which an XPU has the most kernels.
"""

from collections.abc import Callable
from dataclasses import fields
from itertools import count
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from worker.draws import FAILED, NONE, Drawn, Draws
from worker.ops.paged import gather
from worker.ops.upload import upload
from worker.sampler import uniform
from worker.stepping import Finish

SLAB_LOGITS = 1 << 23  # sampled at a time
MOST_SELECTED = 1024  # A larger `top_k` sorts whole rows.
_TEMPORARIES = 14  # of a slab's size, in float32
_SEGMENT = 256
_UNDECIDED = -2
_FLOAT32 = np.finfo(np.float32)


class XpuSampler:
    overlaps = False  # Each of Paddle's uploads and reads waits for all that the card has been given.

    def __init__(self, wait: Callable[[], None], most_rows: int, vocab_size: int) -> None:
        self._wait = wait
        self.working_bytes = 4 * _TEMPORARIES * min(most_rows, _slab_rows(vocab_size)) * vocab_size
        self._draws: Draws | None = None
        self._drawn: Drawn | None = None

    def begin(self, draws: Draws | None) -> None:
        self._draws, self._drawn = draws, None

    def fill_in(self, tokens: Tensor, first_token: int) -> None:
        pass  # No token is awaited, as steps do not overlap.

    def draw(self, share: Tensor, join: Callable[[Tensor], Tensor], all_reduce: Callable[[Tensor], None]) -> None:
        logits = join(share.astype("float32"))
        self._drawn = sample(logits, self._draws) if self._draws else None

    def end(self) -> Finish:
        self._wait()
        drawn = self._drawn
        return lambda: drawn


def sample(logits: Tensor, draws: Draws) -> Drawn:
    drawn, height = Drawn.empty(draws), _slab_rows(logits.shape[1])
    for first in range(0, len(draws.rows), height):
        rows = slice(first, min(first + height, len(draws.rows)))
        own = Drawn(*(getattr(drawn, field.name)[rows] for field in fields(Drawn)))
        _sample_slab(logits[rows], Draws(draws.rows[rows], draws.edits, draws.masks), own)
    return drawn


def _slab_rows(vocab_size: int) -> int:
    return max(SLAB_LOGITS // vocab_size, 1)


def _sample_slab(logits: Tensor, draws: Draws, drawn: Drawn) -> None:
    rows, ids = draws.rows, drawn.ids
    logits = _where(_number(np.inf) > logits, logits, np.inf)  # for NaN
    scores = _masked(_edited(logits, draws), draws)
    is_given = rows["given"] != NONE
    highest = _highest(scores)
    best = _where(_is_finite(highest), _first(paddle.equal(scores, highest)), FAILED)
    if scores is not logits or is_given.any():
        best = paddle.where(upload(is_given[:, None]), _column(rows["given"]), best)
        best = _where(_is_finite(_highest(logits)), best, FAILED)
    ids[:] = best.numpy()[:, 0]

    is_drawn = (rows["coldness"] != 0) & ~is_given & (ids != FAILED)
    is_limited = (rows["top_k"] > 0) & (rows["top_k"] < logits.shape[1])
    for wanted, draw in ((is_drawn & ~is_limited, _draw), (is_drawn & is_limited, _draw_from_largest)):
        if wanted.any():
            ids[wanted] = draw(_rows(scores, wanted), rows[wanted])
    if (wanted := (rows["alternatives"] != NONE) & (ids != FAILED)).any():
        _report(_rows(logits, wanted), wanted, int(rows["alternatives"].max()), drawn)


def _edited(logits: Tensor, draws: Draws) -> Tensor:
    owners = np.repeat(np.arange(len(draws.rows)), draws.rows["edits"])
    if not len(owners):
        return logits
    edits = np.concatenate([draws.edits[row["first_edit"] :][: row["edits"]] for row in draws.rows])
    penalty, presence, frequency = (
        draws.rows[f"{name}_penalty"][owners] for name in ("repetition", "presence", "frequency")
    )
    penalty = np.where(edits["is_repeat"], penalty, 1).clip(_FLOAT32.tiny, 1 / _FLOAT32.tiny)
    places = upload(owners * logits.shape[1] + edits["token"])
    scores = logits.reshape([-1, 1]) * 1.0  # a copy
    values = gather(scores, places) + _column(edits["bias"])
    moved = values * paddle.where(values > _number(0), _column(1 / penalty), _column(penalty))
    moved = paddle.clip(moved, float(_FLOAT32.min), float(_FLOAT32.max))
    values = paddle.where(upload(penalty[:, None] != 1), moved, values)
    values = values - _column(np.where(edits["count"], presence + frequency * edits["count"], 0))
    return paddle.index_put_(scores, (places,), values).reshape(logits.shape)


def _masked(scores: Tensor, draws: Draws) -> Tensor:
    has_mask = draws.rows["mask"] != NONE
    if not has_mask.any():
        return scores
    masks = np.where(has_mask[:, None], draws.masks[draws.rows["mask"]], np.uint8(255))
    return _where(upload(np.unpackbits(masks, 1, scores.shape[1], "little").view(bool)), scores, -np.inf)


def _draw_from_largest(scores: Tensor, rows: NDArray[Any]) -> NDArray[Any]:
    """It draws a rank. Among the tokens with that rank's score, the lowest ranks first."""
    most = int(rows["top_k"].max())
    largest = paddle.topk(scores, most)[0] if most <= MOST_SELECTED else paddle.sort(scores, descending=True)[:, :most]
    ranks = _indices(largest)
    rank = _column(_draw(_where(_column(rows["top_k"]) > ranks, largest, -np.inf), rows))
    score = _at(largest, rank)
    earlier_equals = rank - _sum((largest > score).astype("float32"))
    equals = paddle.cumsum(paddle.equal(scores, score).astype("float32"), 1)
    return _first(equals > earlier_equals).numpy()[:, 0]


def _draw(scores: Tensor, rows: NDArray[Any]) -> NDArray[Any]:
    """As `_draw` in the oracle, which explains the attempts. Each attempt takes only the rows that need it."""
    weights = paddle.exp(paddle.clip((scores - _highest(scores)) * _column(rows["coldness"]), -1000.0, 0.0))
    weights = _where(weights >= _column(rows["min_p"]), weights, 0)
    # Whatever `top_p` is, a token with none heavier is within it. All are within 1, however the sums are rounded.
    enough = _sum(weights) * _column(np.where(rows["top_p"] < 1, rows["top_p"].clip(_FLOAT32.tiny), 2))
    chosen = np.full(len(rows), _UNDECIDED, np.int32)
    for attempt in count():
        is_open = chosen == _UNDECIDED
        index = _invert(weights, np.array([uniform(row, attempt) for row in rows[is_open]]))
        if (rows["top_p"][is_open] < 1).any():
            weights = _where(weights > _at(weights, index), weights, 0)
            index = _where(enough > _sum(weights), index, _UNDECIDED)
        chosen[is_open] = index.numpy()[:, 0]
        if not (again := chosen[is_open] == _UNDECIDED).any():
            break
        weights, enough = _rows(weights, again), _rows(enough, again)
    return chosen


def _invert(weights: Tensor, quantiles: NDArray[np.float64]) -> Tensor:
    segments = _segments(weights)
    sums = paddle.sum(segments, 2, keepdim=True)
    running = paddle.cumsum(sums, 1) - sums + paddle.cumsum(segments, 2)
    running = _where(segments > _number(0), running, -1).flatten(1)  # Rounding must not pick a weight of 0.
    return _first(running > _highest(running) * _column(quantiles.clip(0, 1 - _FLOAT32.eps)))


def _report(logits: Tensor, wanted: NDArray[np.bool_], alternatives: int, drawn: Drawn) -> None:
    shifted = paddle.clip(logits - _highest(logits), float(_FLOAT32.min), 0.0)
    log_total, indices = paddle.log(_sum(paddle.exp(shifted))), _indices(logits)
    logprobs, tops = [_at(shifted, _column(drawn.ids[wanted]))], []
    for _ in range(min(alternatives, logits.shape[1])):
        logprobs.append(_highest(shifted))
        tops.append(_first(paddle.equal(shifted, logprobs[-1])))
        shifted = paddle.where(paddle.equal(indices, tops[-1]), _number(-np.inf), shifted)
    values = (paddle.concat(logprobs, 1) - log_total).numpy()
    drawn.logprobs[wanted], drawn.top_logprobs[wanted, : len(tops)] = values[:, 0], values[:, 1:]
    if tops:
        drawn.top_ids[wanted, : len(tops)] = paddle.concat(tops, 1).numpy()


def _number(value: float) -> Tensor:
    return paddle.full([1, 1], value, "float32")


def _column(values: NDArray[Any]) -> Tensor:
    return upload(values.astype(np.float32)[:, None])


def _rows(values: Tensor, wanted: NDArray[np.bool_]) -> Tensor:
    return values if wanted.all() else gather(values, upload(np.flatnonzero(wanted)))


def _where(condition: Tensor, values: Tensor, otherwise: float) -> Tensor:
    return paddle.where(condition, values, _number(otherwise))


def _highest(values: Tensor) -> Tensor:
    return paddle.max(values, -1, keepdim=True)


def _segments(values: Tensor) -> Tensor:
    """Sums start anew in each, as one in float32 over a vocabulary could lose the small weights."""
    height, width = values.shape
    if missing := -width % _SEGMENT:
        values = paddle.concat([values, paddle.zeros([height, missing], "float32")], 1)
    return values.reshape([height, -1, _SEGMENT])


def _sum(values: Tensor) -> Tensor:
    return paddle.sum(paddle.sum(_segments(values), 2), 1, keepdim=True)


def _is_finite(values: Tensor) -> Tensor:
    return paddle.equal(paddle.clip(values, float(_FLOAT32.min), float(_FLOAT32.max)), values)


def _indices(values: Tensor) -> Tensor:
    return paddle.arange(values.shape[1], dtype="int32").astype("float32").unsqueeze(0)


def _first(condition: Tensor) -> Tensor:
    """Each row's first index at which it holds."""
    return _highest(_where(condition, _indices(condition) * -1.0, -condition.shape[1])) * -1.0


def _at(values: Tensor, index: Tensor) -> Tensor:
    return _highest(_where(paddle.equal(_indices(values), index), values, -np.inf))
