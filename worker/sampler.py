"""Chooses a token from one row of logits. The result depends on that row and the journal, and on nothing else."""

import math
import struct
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from ipc.sampling import Sampling, Token

Logits = NDArray[np.float32]
_SEGMENT = 256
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
        chosen = _draw(scores, scores[chosen], sampling, _uniform(sampling, len(tokens)))
    return Token(chosen) if sampling.logprobs is None else score(logits, chosen, sampling.logprobs)


def score(logits: Logits, token: int, alternatives: int) -> Token:
    """The model's own log-probability of a token, and its likeliest alternatives."""
    shifted = logits - logits[_best(logits)]
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), _FLOAT32.min)
    top = _largest(logprobs, alternatives)
    return Token(token, float(logprobs[token]), top.tolist(), logprobs[top].tolist())


def _best(logits: Logits) -> int:
    best = int(logits.argmax())  # A NaN wins this, so it is seen below.
    if not math.isfinite(logits[best]):
        raise FloatingPointError("the model's logits are not finite")
    return best


def _uniform(sampling: Sampling, position: int) -> float:
    bits = blake2b(struct.pack("<3Q", sampling.seed, sampling.choice, position), digest_size=8).digest()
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


def _draw(scores: Logits, highest: float, sampling: Sampling, uniform: float) -> int:
    kept = _largest(scores, sampling.top_k) if 0 < sampling.top_k < len(scores) else None
    weights = (scores if kept is None else scores[kept]) - highest
    with np.errstate(over="ignore"):
        weights /= np.float32(max(sampling.temperature, float(_FLOAT32.tiny)))
    np.exp(weights, out=weights)
    if sampling.top_p < 1:
        nucleus = _nucleus(weights, sampling.top_p)
        kept, weights = (nucleus if kept is None else kept[nucleus]), weights[nucleus]
    index = _invert(weights, uniform)
    return index if kept is None else int(kept[index])


def _nucleus(weights: Logits, top_p: float) -> NDArray[np.intp]:
    """The heaviest indices that reach `top_p` of the total, and any that tie with the lightest of them."""
    total = float(weights.sum())
    # Weights below this floor add up to less than the share that is dropped, so they need no sorting.
    candidates = np.flatnonzero(weights >= min((1 - top_p) * total / len(weights), 1.0))
    descending = np.sort(weights[candidates])[::-1]
    last = min(int(np.searchsorted(descending.cumsum(dtype=np.float64), top_p * total)), len(descending) - 1)
    nucleus: NDArray[np.intp] = candidates[weights[candidates] >= descending[last]]
    return nucleus


def _invert(weights: Logits, uniform: float) -> int:
    """The index at that quantile. Two levels, since a running sum over a whole vocabulary is slow."""
    bounds = np.add.reduceat(weights, np.arange(0, len(weights), _SEGMENT)).cumsum(dtype=np.float64)
    target = uniform * bounds[-1]
    segment = min(int(np.searchsorted(bounds, target, "right")), int(bounds.argmax()))
    inner = weights[segment * _SEGMENT : (segment + 1) * _SEGMENT].cumsum(dtype=np.float64)
    offset = np.searchsorted(inner, target - (bounds[segment - 1] if segment else 0), "right")
    return segment * _SEGMENT + min(int(offset), int(inner.argmax()))  # Rounding must not pick a weight of 0.
