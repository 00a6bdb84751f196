"""Drafts with a smaller model of the same vocabulary.

Its KV is a throw-away cache in a pool of its own, whose blocks are handed out here. Nothing else ever reads them.
"""

import math
import time
from array import array
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from worker.batch import pack, unpack
from worker.choosing import after_token, draw_of, prepare_draws
from worker.sequence import Chunk, Sequence
from worker.stepping import Stepper

_PROBABILITIES = (0.2, 0.4, 0.6, 0.8)  # They divide the draft model's tokens by how sure it was of them.
_FIRST_ODDS_BY_PROBABILITY = (0.25, 0.45, 0.65, 0.8, 0.95)
_FIRST_ODDS = 0.7
_FIRST_ODDS_WEIGHT = 4  # as so many observations
_MEMORY = 0.98  # of an observation, at each later one, and at each step that brings none
_LEAST_CHANCE = 0.35  # that a draft is right so far, for it to go on
_ROWS_PER_TOKEN_LEFT = 32  # Catching up on so many tokens costs about what drafts save on one token of the answer.
_LEARNING_RATE = 0.2
_HALF_LIFE_TOKENS = 400  # A time that is no longer measured halves in so many of itself, so that it is tried again.


@dataclass
class _Odds:
    first: float
    right: float = 0.0
    tried: float = 0.0

    @property
    def value(self) -> float:
        return (self.right + _FIRST_ODDS_WEIGHT * self.first) / (self.tried + _FIRST_ODDS_WEIGHT)

    def fade(self) -> None:
        self.right, self.tried = _MEMORY * self.right, _MEMORY * self.tried

    def learn(self, is_right: bool) -> None:
        self.fade()
        self.right, self.tried = self.right + is_right, self.tried + 1


@dataclass
class _Follower:
    """What the drafter keeps for one sequence."""

    own: Sequence  # It shares the real one's tokens, and has its own blocks, count of computed tokens, draw and edits.
    odds: _Odds = field(default_factory=lambda: _Odds(_FIRST_ODDS))
    by_probability: list[_Odds] = field(default_factory=lambda: [_Odds(each) for each in _FIRST_ODDS_BY_PROBABILITY])
    start: int = 0  # the position of the last draft
    guesses: list[tuple[int, _Odds]] = field(default_factory=list)  # its tokens, each with the odds of its kind

    def learn(self) -> None:
        """From the tokens that came since the last draft. KV past its first wrong token is forgotten."""
        own, valid = self.own, self.start
        if not self.guesses:
            self.odds.fade()
            return
        for (guess, kind), token in zip(self.guesses, own.tokens[self.start :], strict=False):
            self.odds.learn(guess == token)
            kind.learn(guess == token)
            if guess != token:
                break
            valid += 1
        own.computed, self.guesses = min(own.computed, valid, len(own.tokens) - 1), []

    def guess(self, token: int, logprob: float) -> None:
        self.guesses.append((token, self.by_probability[bisect(_PROBABILITIES, math.exp(min(logprob, 0)))]))

    @property
    def is_unsure(self) -> bool:
        return math.prod(kind.value for _, kind in self.guesses) < _LEAST_CHANCE


class ModelDrafter:
    """`stepper` runs the draft model, on a pool of `blocks` blocks. `vocab_size` is the lesser of the two models'."""

    def __init__(
        self,
        stepper: Stepper,
        *,
        blocks: int,
        block_size: int,
        max_model_len: int,
        max_num_batched_tokens: int,
        vocab_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._stepper, self._block_size, self._max_model_len = stepper, block_size, max_model_len
        self._budget, self._vocab_size, self._clock = max_num_batched_tokens, vocab_size, clock
        self._free = list(range(blocks, 0, -1))  # Block 0 is the scratch block.
        self._followers: dict[Sequence, _Follower] = {}
        self.token_seconds = self._measured_s = self._measured_at = 0.0

    def odds(self, sequence: Sequence, most: int) -> list[float]:
        for gone in [each for each in self._followers if each.is_gone]:
            self._release(self._followers.pop(gone).own)
        if self._measured_s:
            half_lives = (self._clock() - self._measured_at) / (_HALF_LIFE_TOKENS * self._measured_s)
            self.token_seconds = self._measured_s * 0.5**half_lives
        if not (follower := self._followers.get(sequence)):
            follower = self._followers[sequence] = _Follower(self._copy(sequence))
        follower.learn()
        own, known = follower.own, len(sequence.tokens)
        if (room := self._room(own)) < 1:
            self._release(own)
        if known - own.computed > _ROWS_PER_TOKEN_LEFT * (sequence.placed.max_len - known):
            return []
        return [follower.odds.value] * min(most, room)

    def draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """The first pass also catches up on tokens that the model has not seen. Who is left behind gets no draft."""
        chunks, budget = [], self._budget
        followers = {self._followers[sequence].own: self._followers[sequence] for sequence in wanted}
        counts: dict[Sequence, int] = {}
        for sequence in sorted(wanted, key=lambda each: len(each.tokens) - self._followers[each].own.computed):
            own, known = self._followers[sequence].own, len(sequence.tokens)
            counts[own] = min(wanted[sequence], self._room(own))
            if budget and counts[own] > 0:
                self._grow(own, known + counts[own] - 1)
                followers[own].start = known
                edits = sequence.edits
                own.edits = None if edits is None else edits[edits["token"] < self._vocab_size]
                end = min(known, own.computed + budget)
                chunks.append(Chunk(own, own.computed, end, own.tokens[own.computed : end], end == known, []))
                budget -= end - own.computed
        drafts: dict[Sequence, list[int]] = {own: [] for own in followers}
        while chunks:
            drawn, chunks = self._step(chunks), []
            for own, token, logprob in drawn:
                if not 0 <= token < self._vocab_size:  # It failed, or drew padding. That counts as a wrong guess.
                    followers[own].guess(-1, -math.inf)
                    continue
                followers[own].guess(token, logprob)
                drafts[own].append(token)
                if len(drafts[own]) == counts[own] or token in own.placed.end_tokens or followers[own].is_unsure:
                    continue
                if own.edits is not None and own.placed.sampling.has_penalties:
                    own.edits = after_token(own.edits, token)
                chunks.append(Chunk(own, own.computed, own.computed + 1, [token], True, []))
        return {sequence: drafts[self._followers[sequence].own] for sequence in wanted}

    def _step(self, chunks: list[Chunk]) -> list[tuple[Sequence, int, float]]:
        """The token that each chunk draws, if it does, with its log-probability."""
        began, batch = self._clock(), unpack(pack(chunks))
        drawn = self._stepper.launch(batch, prepare_draws(chunks))()
        if len(batch.tokens) <= 2 * len(chunks):  # After a draft that was all kept, a sequence is two tokens behind.
            self._note_time(self._clock() - began)
        for chunk in chunks:
            chunk.sequence.computed = chunk.end
        drawing = [chunk.sequence for chunk in chunks if chunk.samples]
        return list(zip(drawing, drawn.ids.tolist(), drawn.logprobs.tolist(), strict=True)) if drawn else []

    def _note_time(self, seconds: float) -> None:
        before = self._measured_s or seconds
        seconds = min(seconds, 2 * before)  # One stalled step must not undo what is known.
        self.token_seconds = self._measured_s = before + _LEARNING_RATE * (seconds - before)
        self._measured_at = self._clock()

    def _copy(self, sequence: Sequence) -> Sequence:
        """It draws with the request's own seed and settings, so that both models tend to draw the same token."""
        sampling = sequence.placed.sampling
        top_k = sampling.top_k if sampling.top_k < self._vocab_size else 0
        draw = draw_of(replace(sampling, logprobs=0, top_k=top_k))
        placed = replace(sequence.placed, pictures=[])
        return replace(sequence, placed=placed, blocks=array("i"), computed=0, draw=draw, held=[], matcher=None)

    def _room(self, own: Sequence) -> int:
        """The longest draft that has positions and blocks. Its last token needs neither."""
        reach = min((len(own.blocks) + len(self._free)) * self._block_size, self._max_model_len)
        return reach - len(own.tokens) + 1

    def _grow(self, own: Sequence, tokens: int) -> None:
        while len(own.blocks) * self._block_size < tokens:
            own.blocks.append(self._free.pop())

    def _release(self, own: Sequence) -> None:
        self._free += reversed(own.blocks)
        own.blocks, own.computed = array("i"), 0
