"""What a sampler is asked for a step's rows of logits, and what it answers. Every sampler takes these same arrays.

A row's token depends on its logits and its `DRAW` alone. In order, a sampler:

1. applies the row's edits: the bias, then the repetition penalty, then those for presence and frequency.
   A bias of minus infinity bans its token;
2. removes the tokens that the row's mask forbids;
3. takes the first highest score if the temperature is 0, and otherwise draws as sampler.py does.

Log-probabilities are the model's own, before all of that.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

NONE = -1
FAILED = -1  # in place of a token: the row's logits are not finite, or its mask allows nothing

# worker/ops/native/kernels.h has these two as structs.
DRAW = np.dtype(
    [
        ("seed", np.uint64),  # These three are the key of the row's random numbers.
        ("choice", np.uint32),
        ("position", np.uint32),
        ("top_p", np.float64),
        ("repetition_penalty", np.float64),
        ("presence_penalty", np.float64),
        ("frequency_penalty", np.float64),
        ("coldness", np.float32),  # one over the temperature, or 0 if that is 0
        ("min_p", np.float32),
        ("top_k", np.int32),  # 0 is no limit
        ("alternatives", np.int32),  # how many of the likeliest tokens to report; NONE reports no log-probability
        ("given", np.int32),  # Unless it is NONE, the row only scores this token.
        ("mask", np.int32),  # which of the masks, or NONE
        ("first_edit", np.int32),
        ("edits", np.int32),
    ]
)
EDIT = np.dtype(
    [
        ("token", np.int32),  # A row has at most one edit for each.
        ("bias", np.float32),
        ("is_repeat", np.int32),  # It is in the prompt or the answer.
        ("count", np.int32),  # in the answer
    ]
)


@dataclass(frozen=True)
class Draws:
    rows: NDArray[Any]  # a DRAW for each row of logits
    edits: NDArray[Any]  # of EDIT
    masks: NDArray[np.uint8]  # [masks, at least a bit for each token], the first token in the lowest bit


@dataclass(frozen=True)
class Drawn:
    """A row's entries past its own number of alternatives, or past the vocabulary, may hold anything."""

    ids: NDArray[np.int32]  # [rows]
    logprobs: NDArray[np.float32]  # [rows]
    top_ids: NDArray[np.int32]  # [rows, the most alternatives of any row]: likeliest first, and of equals the lowest
    top_logprobs: NDArray[np.float32]

    @classmethod
    def empty(cls, draws: Draws) -> "Drawn":
        rows, width = len(draws.rows), int(draws.rows["alternatives"].max(initial=0))
        tops = np.empty((rows, width), np.int32), np.empty((rows, width), np.float32)
        return cls(np.empty(rows, np.int32), np.empty(rows, np.float32), *tops)
