"""Chooses a token from one row of logits. The result depends on that row and the journal, and on nothing else."""

import itertools
import math
import struct
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from ipc.sampling import Sampling, Token

Logits = NDArray[np.float32]
_SEGMENT = 256
_LOWEST_EXPONENT = -80  # Its weight is too small ever to be drawn. Below it lie subnormal numbers, which are slow.
_FLOAT32 = np.finfo(np.float32)


def sample(
    logits: Logits, sampling: Sampling, tokens: list[int], prompt_len: int, allowed: NDArray[np.bool_] | None = None
) -> Token:
    chosen = _best(logits)
    scores = _adjusted(logits, sampling, tokens, prompt_len)
    if allowed is not None:
        scores = np.where(allowed, scores, np.float32(-np.inf))
    if scores is not logits:
        chosen = _best(scores)
    if sampling.temperature > 0:
        chosen = _draw(scores, scores[chosen], sampling, len(tokens))
    return Token(chosen) if sampling.logprobs is None else score(logits, chosen, sampling.logprobs)


def score(logits: Logits, token: int, alternatives: int) -> Token:
    """The model's own log-probability of a token, and its likeliest alternatives."""
    shifted = logits - logits[_best(logits)]
    top = _largest(shifted, alternatives).tolist()
    logprob, *top_logprobs = np.maximum(shifted[[token, *top]] - np.log(np.exp(shifted).sum()), _FLOAT32.min).tolist()
    return Token(token, logprob, top, top_logprobs)


def _best(logits: Logits) -> int:
    best = int(logits.argmax())  # A NaN wins this, so it is seen below.
    if not math.isfinite(logits[best]):
        raise FloatingPointError("the model's logits are not finite")
    return best


def _uniform(sampling: Sampling, position: int, attempt: int) -> float:
    key = struct.pack("<2Q2I", sampling.seed, sampling.choice, position, attempt)
    bits = blake2b(key, digest_size=8).digest()
    return (int.from_bytes(bits, "little") >> 11) / 2**53


def _adjusted(logits: Logits, sampling: Sampling, tokens: list[int], prompt_len: int) -> Logits:
    counts_matter = sampling.presence_penalty or sampling.frequency_penalty
    if not (counts_matter or sampling.bias_tokens or sampling.repetition_penalty != 1):
        return logits
    scores = logits.copy()
    scores[sampling.bias_tokens] += np.array(sampling.bias_values, np.float32)
    if sampling.repetition_penalty != 1:
        seen, penalty = np.unique(tokens), sampling.repetition_penalty
        values = scores[seen].astype(np.float64)
        scores[seen] = np.where(values > 0, values / penalty, values * penalty).clip(_FLOAT32.min, _FLOAT32.max)
    if counts_matter:
        seen, counts = np.unique(np.array(tokens[prompt_len:], np.int64), return_counts=True)
        scores[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return scores


def _largest(values: Logits, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, largest first; ties go to the lower index."""
    if count == 0:
        return np.empty(0, np.intp)
    count = min(count, len(values))
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def _draw(scores: Logits, highest: float, sampling: Sampling, position: int) -> int:
    kept = _largest(scores, sampling.top_k) if 0 < sampling.top_k < len(scores) else None
    weights = (scores if kept is None else scores[kept]) - highest
    with np.errstate(over="ignore"):
        weights *= np.float32(1 / max(sampling.temperature, float(_FLOAT32.tiny)))
    np.exp(weights.clip(_LOWEST_EXPONENT, 0, out=weights), out=weights)
    bounds = _segment_bounds(weights)
    enough = sampling.top_p * bounds[-1]
    # A token is within `top_p` if the heavier ones add up to less. Drawing until one is, each time from those heavier
    # than the last, is exact, needs no sort, and seldom takes a second round.
    for attempt in itertools.count():
        index = _invert(weights, bounds, _uniform(sampling, position, attempt))
        if sampling.top_p == 1 or weights[index] == 1:
            break
        weights *= weights > weights[index]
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


def _invert(weights: Logits, bounds: NDArray[np.float64], uniform: float) -> int:
    """The index at that quantile."""
    target = uniform * bounds[-1]
    segment = min(int(bounds.searchsorted(target, "right")), int(bounds.argmax()))
    inner = weights[segment * _SEGMENT : (segment + 1) * _SEGMENT].cumsum(dtype=np.float64)
    offset = inner.searchsorted(target - (bounds[segment - 1] if segment else 0), "right")
    return segment * _SEGMENT + min(int(offset), int(inner.argmax()))  # Rounding must not pick a weight of 0.
