"""Chooses what each step computes. It runs in a replica's rank 0, does no I/O, and knows no phases or roles."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ipc.leases import Grow, Grown, Place, Progress, Withdraw, blocks_wanted
from ipc.pictures import Pixels, WantPixels
from ipc.sampling import Token
from worker.sequence import Chunk, HeldPicture, Sequence
from worker.tails import Tails

MAX_HELD_PICTURES = 4  # on their way, as pixels or as embeddings, over all sequences


class Scheduler:
    def __init__(self, block_size: int, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self._block_size, self._max_num_seqs, self._budget = block_size, max_num_seqs, max_num_batched_tokens
        self.sequences: dict[int, Sequence] = {}  # in order of arrival
        self._tails = Tails(block_size)

    def handle(self, message: Place | Withdraw | Grown | Pixels) -> list[Progress]:
        """Call it between steps only. Returns what to report."""
        sequence = self.sequences.get(message.lease)
        match message:
            case Place():
                self.sequences[message.lease] = self._admit(message)
            case Grown() if sequence:
                sequence.blocks += message.new_blocks
                sequence.unreported_blocks += message.new_blocks
            case Pixels() if sequence:
                sequence.held[message.picture - sequence.pictures_asked].pixels = message.data
            case Withdraw() if sequence:
                return [self.let_go(sequence)]
        return []

    def ask_for_blocks(self) -> Grow | None:
        grow = Grow([], [])
        for lease, sequence in self.sequences.items():
            wanted = blocks_wanted(len(sequence.tokens), sequence.placed.max_len, self._block_size)
            if wanted > sequence.blocks_asked == len(sequence.blocks):
                sequence.blocks_asked = wanted
                grow.leases.append(lease)
                grow.totals.append(wanted)
        return grow if grow.leases else None

    def ask_for_pixels(self) -> list[WantPixels]:
        """Oldest first. A sequence holds only its next pictures, and has their blocks: so it can always use them up."""
        room = MAX_HELD_PICTURES - sum(not held.is_tail for each in self.sequences.values() for held in each.held)
        wanted: list[WantPixels] = []
        for lease, sequence in self.sequences.items():
            while len(wanted) < room and (picture := sequence.unasked_picture) and picture.end <= self._room(sequence):
                wanted.append(WantPixels(lease, sequence.pictures_asked))
                sequence.held.append(HeldPicture(picture))
                sequence.pictures_asked += 1
        return wanted

    def next_to_encode(self) -> tuple[Sequence, HeldPicture] | None:
        waiting = ((each, held) for each in self.sequences.values() for held in each.held if held.pixels is not None)
        return next(waiting, None)

    def encoded(self, held: HeldPicture, embeddings: NDArray[np.float32]) -> None:
        held.pixels, held.embeddings = None, embeddings
        self._tails.keep(held.picture, embeddings)

    def plan(self) -> list[Chunk]:
        """Spend the token budget on the gaps between known and computed tokens. What is not ready sits out."""
        gaps = {}
        for sequence in self.sequences.values():
            if (gap := min(sequence.reach(), self._room(sequence)) - sequence.computed) > 0:
                gaps[sequence] = gap
        suspects = [sequence for sequence in gaps if sequence.suspect]
        # One-token gaps go first, so that a long prompt slows the open streams but never stops them.
        chosen = suspects[:1] or sorted(gaps, key=lambda sequence: gaps[sequence] > 1)
        chunks, budget, logit_rows = [], self._budget, self._max_num_seqs
        for sequence in chosen[: self._max_num_seqs]:
            if not (budget and logit_rows):
                break
            length = min(gaps[sequence], budget, logit_rows if sequence.is_scoring else budget)
            chunks.append(Chunk(sequence, sequence.computed + length))
            budget -= length
            logit_rows -= chunks[-1].logit_rows
        return chunks

    def complete(self, chunk: Chunk, token: Token | None, scores: Iterable[Token] = ()) -> Progress:
        sequence, placed = chunk.sequence, chunk.sequence.placed
        sequence.computed = chunk.end
        while sequence.held and sequence.held[0].picture.end <= chunk.end:
            del sequence.held[0]
        finished = False
        if token:
            sequence.tokens.append(token.id)
            sequence.suspect = False
            finished = token.id in placed.end_tokens or len(sequence.tokens) >= placed.max_len
        if finished:
            del self.sequences[placed.lease]
        new_blocks, sequence.unreported_blocks = sequence.unreported_blocks, []
        return Progress(placed.lease, sequence.computed, new_blocks, token, finished, None, list(scores))

    def let_go(self, sequence: Sequence, error: str | None = None, *, bad_logits: bool = False) -> Progress:
        del self.sequences[sequence.placed.lease]
        lease, new_blocks = sequence.placed.lease, sequence.unreported_blocks
        return Progress(lease, sequence.computed, new_blocks, None, True, error, bad_logits=bad_logits)

    def _admit(self, place: Place) -> Sequence:
        sequence = Sequence(
            place, list(place.tokens), list(place.blocks), place.computed, place.suspect, len(place.blocks)
        )
        sequence.pictures_asked = sum(picture.end <= place.computed for picture in place.pictures)
        while (picture := sequence.unasked_picture) and (tail := self._tails.find(picture, place.computed)) is not None:
            sequence.held.append(HeldPicture(picture, embeddings=tail, is_tail=True))
            sequence.pictures_asked += 1
        return sequence

    def _room(self, sequence: Sequence) -> int:
        return len(sequence.blocks) * self._block_size
