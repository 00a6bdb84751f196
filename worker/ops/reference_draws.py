"""A step's draws that use every part of a sampler, to hold one against worker/sampler.py."""

from dataclasses import replace

import numpy as np

from ipc.sampling import Sampling
from worker.choosing import draw_of, edits_of, read_tokens
from worker.draws import DRAW, EDIT, FAILED, Drawn, Draws
from worker.ops.bfloat16 import narrow, widen
from worker.sampler import sample

TOLERANCE = 1e-4  # nats
_VOCAB_SIZE = 32003
_SETTINGS = [
    Sampling(),
    Sampling(temperature=1.0),
    Sampling(temperature=1.3, top_p=0.5),
    Sampling(temperature=0.8, top_k=40, top_p=0.7),
    Sampling(temperature=1.0, top_k=5000, min_p=0.01),
]


class SamplingCase:
    """Each setting is taken plain, with edits, and with a mask. Then come a given token, and a row with a NaN.

    The logits are exact in bfloat16. No random number lies so near a boundary that rounding could change its token.
    """

    def __init__(self) -> None:
        random, rows = np.random.default_rng(0), 3 * len(_SETTINGS) + 2
        self.logits = widen(narrow(4 * random.standard_normal((rows, _VOCAB_SIZE), np.float32)))
        self.logits[-1, -1] = np.nan
        settings = [each for each in _SETTINGS for _ in range(3)] + [Sampling()] * 2
        draws, edits = np.empty(rows, DRAW), np.empty(0, EDIT)
        for row, sampling in enumerate(settings):
            sampling = replace(sampling, seed=row, logprobs=row, repetition_penalty=1.2, frequency_penalty=0.5)
            draws[row] = np.frombuffer(draw_of(sampling), DRAW)[0]
            if row % 3 == 1:
                own = edits_of(sampling, np.argsort(-self.logits[row])[:8].tolist(), 4)
                assert own is not None
                draws["first_edit"][row], draws["edits"][row] = len(edits), len(own)
                edits = np.concatenate([edits, own])
        draws["mask"][2::3], draws["given"][-2] = 0, 7
        mask = np.packbits(random.random((1, _VOCAB_SIZE)) < 0.1, 1, "little")
        self.draws = Draws(draws, edits, mask)

    def check(self, drawn: Drawn) -> float:
        """Raise unless it is what the oracle draws. Give the largest error of a log-probability."""
        expected, rows, error = sample(self.logits, self.draws), range(len(self.logits)), 0.0
        assert expected.ids[-1] == FAILED
        if (drawn.ids != expected.ids).any():
            raise ArithmeticError(f"it drew the tokens {drawn.ids.tolist()}, and numpy {expected.ids.tolist()}")
        tokens = (read_tokens(self.draws, each, rows, _VOCAB_SIZE) for each in (drawn, expected))
        for ours, theirs in zip(*tokens, strict=True):
            if ours.top_ids != theirs.top_ids:
                raise ArithmeticError(f"its likeliest tokens are {ours.top_ids}, and numpy's {theirs.top_ids}")
            values = np.array([[each.logprob, *each.top_logprobs] for each in (ours, theirs)])
            if not (difference := float(np.abs(values[0] - values[1]).max())) < TOLERANCE:
                raise ArithmeticError(f"a log-probability differs from numpy's by {difference:.2g}")
            error = max(error, difference)
        return error
