"""Chooses what each step computes. It runs in a replica's rank 0, does no I/O, and knows no phases or roles."""

from array import array
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from ipc.leases import LOOKAHEAD_TOKENS, Grow, Grown, Place, Progress, Withdraw, blocks_wanted
from ipc.pictures import Pixels, WantPixels
from ipc.sampling import Token
from worker.choosing import after_token, draw_of, edits_of
from worker.sequence import Chunk, HeldPicture, Sequence
from worker.tails import Tails

MAX_HELD_PICTURES = 4  # on their way, as pixels or as embeddings, over all sequences


class Scheduler:
    def __init__(self, block_size: int, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self._block_size, self._max_num_seqs, self._budget = block_size, max_num_seqs, max_num_batched_tokens
        self.sequences: dict[int, Sequence] = {}  # in order of arrival
        self._tails = Tails(block_size)

    def handle(self, message: Place | Withdraw | Grown | Pixels) -> list[Progress]:
        """Returns what to report, once no step writes to those leases."""
        sequence = self.sequences.get(message.lease)
        match message:
            case Place():
                self.sequences[message.lease] = self._admit(message)
            case Grown() if sequence:
                sequence.blocks.extend(message.new_blocks)
                sequence.unreported_blocks += message.new_blocks
            case Pixels() if sequence:
                sequence.held[message.picture - sequence.pictures_asked].pixels = message.data
            case Withdraw() if sequence:
                return [self.let_go(sequence)]
        return []

    def ask_for_blocks(self) -> Grow | None:
        grow = Grow([], [])
        for lease, sequence in self.sequences.items():
            if len(sequence.tokens) + LOOKAHEAD_TOKENS <= sequence.blocks_asked * self._block_size:
                continue
            wanted = blocks_wanted(len(sequence.tokens), sequence.placed.max_len, self._block_size)
            if wanted > sequence.blocks_asked == len(sequence.blocks):
                sequence.blocks_asked = wanted
                grow.leases.append(lease)
                grow.totals.append(wanted)
        return grow if grow.leases else None

    def ask_for_pixels(self) -> list[WantPixels]:
        """Oldest first. A sequence holds only its next pictures, and has their blocks: so it can always use them up."""
        seeing = {lease: sequence for lease, sequence in self.sequences.items() if sequence.placed.pictures}
        room = MAX_HELD_PICTURES - sum(not held.is_tail for each in seeing.values() for held in each.held)
        wanted: list[WantPixels] = []
        for lease, sequence in seeing.items():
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

    def plan(self, running: Collection[Chunk] = ()) -> list[Chunk]:
        """Spend the token budget on the gaps between known and computed tokens. What is not ready sits out.

        `running` is a step that has yet to be completed. If the next depends on its results, there is none for now.
        """
        if running and not self._can_follow(running):
            return []
        ahead, row = {}, 0
        for chunk in running:
            row += chunk.logit_rows
            ahead[chunk.sequence] = chunk, row - 1
        suspects, decodes, prompts = (list[tuple[Sequence, int, int, int]]() for _ in range(3))
        for sequence in self.sequences.values():
            start, known, reach = sequence.computed, len(sequence.tokens), sequence.reach()
            if sequence in ahead:
                start = ahead[sequence][0].end
                if start == known and known + 1 < sequence.placed.max_len:
                    known = reach = known + 1
            if (gap := min(reach, len(sequence.blocks) * self._block_size) - start) > 0:
                (suspects if sequence.suspect else prompts if gap > 1 else decodes).append(
                    (sequence, start, gap, known)
                )
        # One-token gaps go first, so that a long prompt slows the open streams but never stops them.
        chunks, budget, logit_rows = [], self._budget, self._max_num_seqs
        for sequence, start, gap, known in (suspects[:1] or decodes + prompts)[: self._max_num_seqs]:
            if not (budget and logit_rows):
                break
            # Once it has a token, the launcher has had all its prompt's scores.
            is_scoring = sequence.placed.sampling.score_prompt and known == sequence.placed.prompt_len
            length = min(gap, budget, logit_rows) if is_scoring else gap if gap < budget else budget
            end = start + length
            samples, tokens = end == known, sequence.tokens[start:end] or [-1 - ahead[sequence][1]]
            scored = length - samples if is_scoring else 0
            chunks.append(Chunk(sequence, start, end, tokens, samples, scored))
            budget -= length
            logit_rows -= scored + samples
        return chunks

    def complete(self, chunk: Chunk, tokens: Collection[Token], scores: Iterable[Token] = ()) -> list[Progress]:
        """`tokens` is what `chunk.keep` gave. The KV of the draft's other tokens lies past what counts as computed."""
        sequence, placed, progress = chunk.sequence, chunk.sequence.placed, []
        while sequence.held and sequence.held[0].picture.end <= chunk.end:
            del sequence.held[0]
        for sequence.computed, token in enumerate(tokens or [None], chunk.end):
            if token:
                sequence.tokens.append(token.id)
                sequence.suspect = False
                if sequence.edits is not None and placed.sampling.has_penalties:
                    sequence.edits = after_token(sequence.edits, token.id)
                if token.id in placed.end_tokens or len(sequence.tokens) >= placed.max_len:
                    self._forget(sequence)
            new_blocks, sequence.unreported_blocks = sequence.unreported_blocks, []
            entry = Progress(placed.lease, sequence.computed, new_blocks, token, sequence.is_gone, None, list(scores))
            progress.append(entry)
            scores = ()
        return progress

    def take_plain(self, chunk: Chunk, token: int) -> bool:
        """`complete` for a chunk's one token, unless there would be more to report than that token."""
        sequence, placed = chunk.sequence, chunk.sequence.placed
        if not sequence.is_plain or sequence.unreported_blocks or sequence.held:
            return False
        if token in placed.end_tokens or chunk.end + 1 >= placed.max_len:
            return False
        sequence.tokens.append(token)
        sequence.computed, sequence.suspect = chunk.end, False
        return True

    def let_go(self, sequence: Sequence, error: str | None = None, *, bad_logits: bool = False) -> Progress:
        self._forget(sequence)
        lease, new_blocks = sequence.placed.lease, sequence.unreported_blocks
        return Progress(lease, sequence.computed, new_blocks, None, True, error, bad_logits=bad_logits)

    def _forget(self, sequence: Sequence) -> None:
        del self.sequences[sequence.placed.lease]
        sequence.is_gone = True

    def _can_follow(self, running: Collection[Chunk]) -> bool:
        """A grammar and penalties need the real token. And a suspect must have the device to itself."""
        for chunk in running:
            sampling = chunk.sequence.placed.sampling
            if not chunk.sequence.is_plain and chunk.samples and (sampling.grammar or sampling.has_penalties):
                return False
        return not any(sequence.suspect for sequence in (*self.sequences.values(), next(iter(running)).sequence))

    def _admit(self, place: Place) -> Sequence:
        sampling = place.sampling
        has_logprobs = sampling.score_prompt or sampling.logprobs is not None
        sequence = Sequence(
            placed=place,
            tokens=list(place.tokens),
            blocks=array("i", place.blocks),
            computed=place.computed,
            suspect=place.suspect,
            blocks_asked=len(place.blocks),
            draw=draw_of(sampling),
            edits=edits_of(sampling, place.tokens, place.prompt_len),
            is_plain=not (sampling.grammar or sampling.has_penalties or has_logprobs),
        )
        sequence.pictures_asked = sum(picture.end <= place.computed for picture in place.pictures)
        while (picture := sequence.unasked_picture) and (tail := self._tails.find(picture, place.computed)) is not None:
            sequence.held.append(HeldPicture(picture, embeddings=tail, is_tail=True))
            sequence.pictures_asked += 1
        return sequence

    def _room(self, sequence: Sequence) -> int:
        return len(sequence.blocks) * self._block_size
