"""A request as a replica's rank 0 knows it, and the part of it that one step computes."""

from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipc.leases import Place
from ipc.pictures import Picture
from ipc.sampling import Token
from worker.bans import Bans
from worker.matcher import GrammarError, Matcher


@dataclass(eq=False)
class HeldPicture:
    """It has neither pixels nor embeddings while the pixels are on their way, and never both."""

    picture: Picture
    pixels: bytes | None = None
    embeddings: NDArray[np.float32] | None = None  # of its last tokens: at least those that are not computed
    is_cached: bool = False  # Its embeddings belong to `EmbeddingCache`, and take nothing from the budget.


@dataclass(eq=False)
class Sequence:
    placed: Place
    tokens: list[int]
    blocks: "array[int]"  # of int32, so that a step copies them as bytes
    computed: int  # how many of its tokens have their KV
    suspect: bool  # see `Place.suspect`
    blocks_asked: int  # those that it has, and those that the cache manager has yet to send
    draw: bytes  # from `draw_of` in choosing.py
    edits: NDArray[Any] | None  # from `edits_of` there
    may_wait: bool  # for a picture or a matcher
    is_plain: bool  # Its tokens need no log-probabilities, and change nothing in how the next is drawn.
    is_gone: bool = False  # It was let go, perhaps while a step still computed it.
    unreported_blocks: list[int] = field(default_factory=list)
    pictures_asked: int = 0  # counting those that the cache covered
    held: list[HeldPicture] = field(default_factory=list)  # its next pictures, in order
    matcher: Matcher | None = None
    bans: Bans | None = None

    @property
    def unasked_picture(self) -> Picture | None:
        pictures = self.placed.pictures
        return pictures[self.pictures_asked] if self.pictures_asked < len(pictures) else None

    @property
    def is_scoring(self) -> bool:
        """Whether its prompt's log-probabilities are still owed. All have been reported once it has a token."""
        return self.placed.sampling.score_prompt and len(self.tokens) == self.placed.prompt_len

    def reach(self) -> int:
        """How many of its tokens can be computed without a picture or a matcher that is not ready."""
        awaited = next((held.picture for held in self.held if held.embeddings is None), self.unasked_picture)
        if awaited:
            return awaited.start
        if self.placed.sampling.grammar and not self.matcher:  # Only the last row draws a token, and needs the mask.
            return len(self.tokens) - 1
        return len(self.tokens)


@dataclass(eq=False, slots=True)
class Chunk:
    """Positions `[start, end)` of one sequence, and after them a guess at its next tokens."""

    sequence: Sequence
    start: int
    end: int
    tokens: list[int]  # A negative one is still being drawn: see `Stepper.overlaps`.
    samples: bool  # It reaches the sequence's end, so its last row and the draft's rows each draw a token.
    drafts: list[int]
    scored: int = 0  # so many first rows score the prompt's own next tokens
    error: GrammarError | None = None

    @property
    def logit_rows(self) -> int:
        """How many of its last rows need logits."""
        return self.scored + (1 if self.samples else 0) + len(self.drafts)

    def keep(self, drawn: list[Token]) -> list[Token]:
        """Of the tokens that its rows drew, those up to the first that the draft did not foresee."""
        for index, (token, guess) in enumerate(zip(drawn, self.drafts, strict=False)):
            if token.id != guess:
                return drawn[: index + 1]
        return drawn
