"""Drafts with a smaller model of the same vocabulary.

Its KV is a throw-away cache in a pool of its own, whose blocks are handed out here. Nothing else ever reads them.
"""

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from worker.batch import pack, unpack
from worker.choosing import after_token, draw_of, prepare_draws
from worker.draws import FAILED
from worker.sequence import Chunk, Sequence
from worker.stepping import Stepper

_FIRST_ODDS = 0.7  # that a token is right if those before it are
_FIRST_ODDS_WEIGHT = 4  # as so many observations
_MEMORY = 0.98  # An observation's weight is multiplied by this at each later one.
_RECOVERY = 0.99  # Likewise at each step with no draft, so a sequence whose drafts failed is tried again.
_ROWS_PER_TOKEN_LEFT = 32  # Catching up on so many tokens costs about what drafts save on one token of the answer.
_LEARNING_RATE = 0.2
# While nothing is drafted, the estimate of a token's time halves every so many of those times. So drafts that once
# seemed too slow are tried again.
_HALF_LIFE_TOKENS = 400


@dataclass
class _Follower:
    """What the drafter keeps for one sequence."""

    own: Sequence  # It shares the real one's tokens, and has its own blocks, count of computed tokens, draw and edits.
    right: float = 0.0
    tried: float = 0.0
    start: int = 0  # the position of the last draft
    guesses: list[int] = field(default_factory=list)  # its tokens

    @property
    def odds(self) -> float:
        return (self.right + _FIRST_ODDS_WEIGHT * _FIRST_ODDS) / (self.tried + _FIRST_ODDS_WEIGHT)

    def learn(self) -> None:
        """Update the odds from the tokens that came since the last draft, and forget the KV of its wrong tokens."""
        own, valid = self.own, self.start
        if not self.guesses:
            self.right, self.tried = _RECOVERY * self.right, _RECOVERY * self.tried
            return
        for guess, token in zip(self.guesses, own.tokens[self.start :], strict=False):
            self.right, self.tried = _MEMORY * self.right, _MEMORY * self.tried + 1
            if guess != token:
                break
            self.right += 1
            valid += 1
        own.computed, self.guesses = min(own.computed, valid, len(own.tokens) - 1), []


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
        return [follower.odds] * min(most, room)

    def draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """The first step also computes the tokens that the draft model has not seen.

        A sequence that cannot catch up within that step's budget gets no draft.
        """
        followers = {sequence: self._followers[sequence] for sequence in wanted}
        chunks, budget = [], self._budget
        asked: dict[Sequence, tuple[list[int], int]] = {}  # by their copies: the guesses so far, and how many to make
        for sequence, follower in sorted(
            followers.items(), key=lambda each: len(each[0].tokens) - each[1].own.computed
        ):
            own, known, edits = follower.own, len(sequence.tokens), sequence.edits
            if budget and (count := min(wanted[sequence], self._room(own))) > 0:
                self._grow(own, known + count - 1)
                follower.start, asked[own] = known, (follower.guesses, count)
                own.edits = None if edits is None else edits[edits["token"] < self._vocab_size]
                end = min(known, own.computed + budget)
                chunks.append(Chunk(own, own.computed, end, own.tokens[own.computed : end], end == known, drafts=[]))
                budget -= end - own.computed
        while chunks:
            drawn, chunks = self._step(chunks), []
            for own, token in drawn:
                guesses, count = asked[own]
                guesses.append(token if token < self._vocab_size else FAILED)  # Padding is no token.
                if len(guesses) == count or guesses[-1] == FAILED or token in own.placed.end_tokens:
                    continue
                if own.edits is not None and own.placed.sampling.has_penalties:
                    own.edits = after_token(own.edits, token)
                chunks.append(Chunk(own, own.computed, own.computed + 1, [token], True, drafts=[]))
        return {
            sequence: [each for each in follower.guesses if each != FAILED] for sequence, follower in followers.items()
        }

    def _step(self, chunks: list[Chunk]) -> list[tuple[Sequence, int]]:
        """The token that each chunk draws, if it does."""
        began, batch = self._clock(), unpack(pack(chunks))
        drawn = self._stepper.launch(batch, prepare_draws(chunks))()
        if len(batch.tokens) <= 2 * len(chunks):  # After a draft that was all kept, a sequence is two tokens behind.
            self._note_time(self._clock() - began)
        for chunk in chunks:
            chunk.sequence.computed = chunk.end
        drawing = [chunk.sequence for chunk in chunks if chunk.samples]
        return list(zip(drawing, drawn.ids.tolist(), strict=True)) if drawn else []

    def _note_time(self, seconds: float) -> None:
        before = self._measured_s or seconds
        seconds = min(seconds, 2 * before)  # One stalled step must not undo what is known.
        self.token_seconds = self._measured_s = before + _LEARNING_RATE * (seconds - before)
        self._measured_at = self._clock()

    def _copy(self, sequence: Sequence) -> Sequence:
        """It draws with the request's own seed and settings, so that both models tend to draw the same token."""
        sampling = sequence.placed.sampling
        top_k = sampling.top_k if sampling.top_k < self._vocab_size else 0
        draw = draw_of(replace(sampling, logprobs=None, top_k=top_k))
        placed = replace(sequence.placed, pictures=[])
        own = replace(sequence, placed=placed, blocks=array("i"), computed=0, draw=draw, held=[])
        own.matcher = own.bans = None  # A guess need not obey them, and they may name tokens that this model lacks.
        return own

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
