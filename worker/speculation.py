"""Decides how many guessed tokens each sequence adds to a step. It does no I/O and reads no clock.

A draft is only a guess: the model samples each of its positions as usual, and the draft is kept while they are equal.
So nothing here can change an answer, only how soon it comes.
"""

import math
from itertools import accumulate
from operator import mul
from typing import Protocol

from worker.sequence import Chunk, Sequence
from worker.stepping import MOST_SPECULATING_ROWS

_FIRST_FREE_ROWS = 6  # The first guess: multiplying so many rows takes as long as reading the weights.
_LEARNING_RATE = 0.2
_LEAST_GAIN = 1.02  # A smaller one is within the estimates' error.


class Drafter(Protocol):
    token_seconds: float  # that one more token of the step's longest draft takes to make

    def odds(self, sequence: Sequence, most: int) -> list[float]:
        """For each token that it could draft now, the chance that it is right if those before it are."""

    def draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """At most so many tokens for each. `odds` has just been asked about these sequences."""


class StepTimes:
    """Estimates a step's time from its rows.

    A small step waits for its weights to be read, and a large one for its arithmetic. So a step takes about the root of
    the sum of those two times' squares. Both are learnt from the steps that run.
    """

    def __init__(self) -> None:
        self._reading_s = self._row_s = 0.0

    def seconds(self, rows: int) -> float:
        return math.hypot(self._reading_s, rows * self._row_s)

    def learn(self, rows: int, seconds: float) -> None:
        if not self._reading_s:
            self._row_s = seconds / math.hypot(_FIRST_FREE_ROWS, rows)
            self._reading_s = _FIRST_FREE_ROWS * self._row_s
        expected = self.seconds(rows)
        error = min(max(seconds / expected, 0.5), 2)  # One stalled step must not undo what is known.
        arithmetic = (rows * self._row_s / expected) ** 2  # Each of the two moves by its share of the step.
        self._row_s *= error ** (_LEARNING_RATE * arithmetic)
        self._reading_s *= error ** (_LEARNING_RATE * (1 - arithmetic))


class Speculation:
    def __init__(self, drafter: Drafter, most_tokens: int, block_size: int, max_num_batched_tokens: int) -> None:
        self._drafter, self._most_tokens, self._block_size = drafter, most_tokens, block_size
        self._most_rows = min(MOST_SPECULATING_ROWS, max_num_batched_tokens)
        self.times = StepTimes()

    def add_drafts(self, chunks: list[Chunk]) -> None:
        """Only to a step that does nothing but decode, and has rows to spare."""
        if not 0 < 2 * len(chunks) <= self._most_rows or not self.times.seconds(1):
            return
        if not all(chunk.samples and chunk.end - chunk.start == 1 and not chunk.sequence.suspect for chunk in chunks):
            return
        odds = {chunk.sequence: self._drafter.odds(chunk.sequence, self._room(chunk)) for chunk in chunks}
        if wanted := self._best_lengths(odds):
            drafts = self._drafter.draft(wanted)
            for chunk in chunks:
                draft, end_tokens = drafts.get(chunk.sequence, []), chunk.sequence.placed.end_tokens
                # No token follows an end token, so it needs no row.
                chunk.drafts = draft[: next((i for i, token in enumerate(draft) if token in end_tokens), None)]

    def _room(self, chunk: Chunk) -> int:
        sequence = chunk.sequence
        reach = min(len(sequence.blocks) * self._block_size, sequence.placed.max_len - 1)
        return min(reach - chunk.end, self._most_tokens)

    def _best_lengths(self, odds: dict[Sequence, list[float]]) -> dict[Sequence, int]:
        """Take the likeliest tokens first, and as many as give the most tokens a second."""
        offers = [
            (chance, length, sequence)
            for sequence, each in odds.items()
            for length, chance in enumerate(accumulate(each, mul), 1)
        ]
        offers.sort(key=lambda offer: -offer[0])
        rows = len(odds)
        tokens, longest, best_count = float(rows), 0, 0
        best_rate = _LEAST_GAIN * rows / self.times.seconds(rows)
        for count, (chance, length, _) in enumerate(offers[: self._most_rows - rows], 1):
            tokens, longest = tokens + chance, max(longest, length)
            rate = tokens / (self.times.seconds(rows + count) + longest * self._drafter.token_seconds)
            if rate > best_rate:
                best_rate, best_count = rate, count
        return {sequence: length for _, length, sequence in offers[:best_count]}
