"""A request as a replica's rank 0 knows it, and the part of it that one step computes."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ipc.leases import Place
from ipc.pictures import Picture
from worker.matcher import Matcher


@dataclass(eq=False)
class HeldPicture:
    """It has neither pixels nor embeddings while the pixels are on their way, and never both."""

    picture: Picture
    pixels: bytes | None = None
    embeddings: NDArray[np.float32] | None = None  # of its last tokens: at least those that are not computed
    is_tail: bool = False  # Its embeddings belong to `Tails`, and take nothing from the budget.


@dataclass(eq=False)
class Sequence:
    placed: Place
    tokens: list[int]
    blocks: list[int]
    computed: int
    suspect: bool
    blocks_asked: int
    unreported_blocks: list[int] = field(default_factory=list)
    pictures_asked: int = 0  # counting those that the cache covered
    held: list[HeldPicture] = field(default_factory=list)  # its next pictures, in order
    matcher: Matcher | None = None

    @property
    def unasked_picture(self) -> Picture | None:
        pictures = self.placed.pictures
        return pictures[self.pictures_asked] if self.pictures_asked < len(pictures) else None

    @property
    def is_scoring(self) -> bool:
        """Once it has a token, the launcher has had all its prompt's scores."""
        return self.placed.sampling.score_prompt and len(self.tokens) == self.placed.prompt_len

    def reach(self) -> int:
        """How many of its tokens can be computed without a picture or a matcher that is not ready."""
        awaited = next((held.picture for held in self.held if held.embeddings is None), self.unasked_picture)
        if awaited:
            return awaited.start
        return len(self.tokens) - bool(self.placed.sampling.grammar and not self.matcher)


@dataclass(frozen=True)
class Chunk:
    """Positions `[sequence.computed, end)` of one sequence."""

    sequence: Sequence
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)

    @property
    def logit_rows(self) -> int:
        """How many of its last rows need logits."""
        return self.end - self.sequence.computed if self.sequence.is_scoring else int(self.samples)
