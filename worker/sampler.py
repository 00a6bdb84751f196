"""The sampler in numpy, a row at a time. It serves runners that give only logits, and is the other samplers' oracle."""

import itertools
import math
import struct
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker.draws import FAILED, NONE, Drawn, Draws

Logits = NDArray[np.float32]
_SEGMENT = 256
_LOWEST_EXPONENT = -80  # Its weight is too small ever to be drawn. Below it lie subnormal numbers, which are slow.
_FLOAT32 = np.finfo(np.float32)


def sample(logits: NDArray[np.float32], draws: Draws) -> Drawn:
    drawn = Drawn.empty(draws)
    for index, (row, draw) in enumerate(zip(logits, draws.rows, strict=True)):
        token = drawn.ids[index] = _choose(row, draw, draws)
        if token != FAILED and draw["alternatives"] != NONE:
            shifted = row - row.max()
            top = _largest(shifted, int(draw["alternatives"]))
            logprobs = np.maximum(shifted[[token, *top]] - np.log(np.exp(shifted).sum()), _FLOAT32.min)
            drawn.logprobs[index] = logprobs[0]
            drawn.top_ids[index, : len(top)], drawn.top_logprobs[index, : len(top)] = top, logprobs[1:]
    return drawn


def uniform(draw: Any, attempt: int) -> float:
    """In [0, 1), and a function of the DRAW's seed, choice and position, and of the attempt."""
    key = struct.pack("<2Q2I", draw["seed"], draw["choice"], draw["position"], attempt)
    bits = blake2b(key, digest_size=8).digest()
    return (int.from_bytes(bits, "little") >> 11) / 2**53


def _choose(logits: Logits, draw: Any, draws: Draws) -> int:
    if (best := _best(logits)) == FAILED:
        return FAILED
    if draw["given"] != NONE:
        return int(draw["given"])
    scores = logits
    if draw["edits"]:
        scores = _edited(scores, draw, draws.edits[draw["first_edit"] :][: draw["edits"]])
    if draw["mask"] != NONE:
        allowed = np.unpackbits(draws.masks[draw["mask"]], count=len(scores), bitorder="little")
        scores = np.where(allowed, scores, np.float32(-np.inf))
    if scores is not logits:
        best = _best(scores)
    return _draw(scores, scores[best], draw) if draw["coldness"] and best != FAILED else best


def _best(logits: Logits) -> int:
    best = int(logits.argmax())  # A NaN wins this, so it is seen below.
    return best if math.isfinite(logits[best]) else FAILED


def _edited(logits: Logits, draw: Any, edits: NDArray[Any]) -> Logits:
    scores = logits.copy()
    scores[edits["token"]] += edits["bias"]
    if (penalty := draw["repetition_penalty"]) != 1:
        repeats = edits["token"][edits["is_repeat"] != 0]
        values = scores[repeats].astype(np.float64)
        scores[repeats] = np.where(values > 0, values / penalty, values * penalty).clip(_FLOAT32.min, _FLOAT32.max)
    counted = edits[edits["count"] != 0]
    scores[counted["token"]] -= draw["presence_penalty"] + draw["frequency_penalty"] * counted["count"]
    return scores


def _largest(values: Logits, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, largest first; ties go to the lower index."""
    if count == 0:
        return np.empty(0, np.intp)
    count = min(count, len(values))
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def _draw(scores: Logits, highest: float, draw: Any) -> int:
    """The weights are in the tokens' order, or under `top_k` in their own, the heaviest first."""
    top_k, top_p = int(draw["top_k"]), draw["top_p"]
    kept = _largest(scores, top_k) if 0 < top_k < len(scores) else None
    weights = (scores if kept is None else scores[kept]) - highest
    with np.errstate(over="ignore"):
        weights *= draw["coldness"]
    np.exp(weights.clip(_LOWEST_EXPONENT, 0, out=weights), out=weights)
    if draw["min_p"]:
        weights *= weights >= draw["min_p"]  # This zeroes the others, much faster than assigning through a mask.
    bounds = _segment_bounds(weights)
    enough = top_p * bounds[-1]
    # A token is within `top_p` if the heavier ones add up to less. Drawing until one is, each time from those heavier
    # than the last, is exact, needs no sort, and seldom takes a second round.
    for attempt in itertools.count():
        index = _invert(weights, bounds, uniform(draw, attempt))
        if top_p == 1 or weights[index] == 1:
            break
        weights *= weights > weights[index]  # Likewise, only the heavier ones stay.
        bounds = _segment_bounds(weights)
        if bounds[-1] < enough:
            break
    return index if kept is None else int(kept[index])


def _segment_bounds(weights: Logits) -> NDArray[np.float64]:
    """The running sum at the end of each segment. One over a whole vocabulary would be slow."""
    whole = len(weights) - len(weights) % _SEGMENT
    sums = np.empty(whole // _SEGMENT + 1, np.float32)
    np.einsum("ij->i", weights[:whole].reshape(-1, _SEGMENT), out=sums[:-1])  # thrice as fast as `sum`
    sums[-1] = weights[whole:].sum()
    return sums.cumsum(dtype=np.float64)


def _invert(weights: Logits, bounds: NDArray[np.float64], quantile: float) -> int:
    """The index at that quantile."""
    target = quantile * bounds[-1]
    segment = min(int(bounds.searchsorted(target, "right")), int(bounds.argmax()))
    inner = weights[segment * _SEGMENT : (segment + 1) * _SEGMENT].cumsum(dtype=np.float64)
    offset = inner.searchsorted(target - (bounds[segment - 1] if segment else 0), "right")
    return segment * _SEGMENT + min(int(offset), int(inner.argmax()))  # Rounding must not pick a weight of 0.
