"""Chooses what each step computes. It runs in a replica's rank 0, does no I/O, and knows no phases or roles.

A sequence's *gap* is its tokens that are known but have no KV yet: many in a new prompt, and one while it decodes. A
*suspect* is a sequence that may have crashed a worker. It runs in steps of its own until it has a token.
"""

import math
from array import array
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from ipc.leases import LOOKAHEAD_TOKENS, Grow, Grown, Place, Progress, Withdraw, blocks_wanted
from ipc.pictures import Pixels, WantPixels
from ipc.sampling import Token
from worker.bans import bans_of
from worker.choosing import after_token, draw_of, edits_of
from worker.embedding_cache import EmbeddingCache
from worker.prompt_order import by_tenant, in_turn
from worker.sequence import Chunk, HeldPicture, Sequence

MAX_HELD_PICTURES = 4  # on their way, as pixels or as embeddings, over all sequences


class Scheduler:
    def __init__(self, block_size: int, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self._block_size, self._max_num_seqs, self._budget = block_size, max_num_seqs, max_num_batched_tokens
        self.sequences: dict[int, Sequence] = {}  # in order of arrival
        self._embeddings = EmbeddingCache(block_size)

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
            awaits_blocks = sequence.blocks_asked != len(sequence.blocks)
            if wanted > sequence.blocks_asked and not awaits_blocks:
                sequence.blocks_asked = wanted
                grow.leases.append(lease)
                grow.totals.append(wanted)
        return grow if grow.leases else None

    def ask_for_pixels(self) -> list[WantPixels]:
        """Oldest sequence first. Each asks only for its next pictures, and only once it has their blocks.

        So it can always compute what it holds, and never keeps the room for pictures while it waits.
        """
        seeing = {lease: sequence for lease, sequence in self.sequences.items() if sequence.may_wait}
        room = MAX_HELD_PICTURES - sum(1 for each in seeing.values() for held in each.held if not held.is_cached)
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
        self._embeddings.keep(held.picture, embeddings)

    def plan(self, running: Collection[Chunk] = ()) -> list[Chunk]:
        """Spend the token budget on the sequences' gaps. A sequence that is not ready is left out.

        `running` is a step that has yet to be completed. If the next step needs its results, the plan is empty.
        """
        if running and not self._can_follow(running):
            return []
        suspects, decodes, prompts = self._gaps(running)
        if suspects:
            decodes, prompts = [], suspects[:1]
        # One-token gaps go first, so that a long prompt slows the open streams but never stops them.
        chunks = decodes[: min(self._max_num_seqs, self._budget)]
        budget, logit_rows = self._budget - len(chunks), self._max_num_seqs - len(chunks)
        for gaps, share in by_tenant(prompts) if prompts else ():
            part = math.ceil(budget * share)
            for chunk in in_turn(gaps, part)[: self._max_num_seqs - len(chunks)]:
                if not (part and logit_rows):
                    break
                sequence = chunk.sequence
                length = min(chunk.end - chunk.start, part, logit_rows if sequence.is_scoring else part)
                if chunk.start + length < chunk.end:  # The rest of the gap waits for a later step.
                    chunk.end, chunk.samples = chunk.start + length, False
                chunk.tokens = sequence.tokens[chunk.start : chunk.end]
                if sequence.is_scoring:
                    chunk.scored = length - 1 if chunk.samples else length
                chunks.append(chunk)
                budget, part, logit_rows = budget - length, part - length, logit_rows - chunk.logit_rows
        return chunks

    def _gaps(self, running: Collection[Chunk]) -> tuple[list[Chunk], list[Chunk], list[Chunk]]:
        """A chunk for every gap that could be computed, in three lists: suspects, decodes and prompts.

        Only a decode's chunk has its `tokens` yet. This runs for every sequence in every step, so it is written for
        speed.
        """
        ahead, row = {}, 0  # for each running sequence: where its chunk ends, and the stand-in for the token it draws
        for chunk in running:
            row += chunk.logit_rows
            ahead[chunk.sequence] = chunk.end, -row
        suspects, decodes, prompts, block_size = list[Chunk](), list[Chunk](), list[Chunk](), self._block_size
        for sequence in self.sequences.values():
            tokens, room = sequence.tokens, len(sequence.blocks) * block_size
            start, last, known = sequence.computed, tokens[-1], len(tokens)
            reach = sequence.reach() if sequence.may_wait else known
            if sequence in ahead:
                start, awaited = ahead[sequence]
                if start == known and known + 1 < sequence.placed.max_len:
                    last, known, reach = awaited, known + 1, known + 1
            end = reach if reach < room else room  # `min` is slower.
            if end <= start:
                continue
            if end == known and end - start == 1 and not sequence.suspect:
                decodes.append(Chunk(sequence, start, end, [last], True, []))
            else:
                (suspects if sequence.suspect else prompts).append(Chunk(sequence, start, end, [], end == known, []))
        return suspects, decodes, prompts

    def complete(self, chunk: Chunk, tokens: Collection[Token], scores: Iterable[Token] = ()) -> list[Progress]:
        """Record a finished chunk, and return what to report. `tokens` is what `chunk.keep` gave.

        The KV of a draft's rejected tokens lies past `computed`, so a later step writes over it.
        """
        sequence, placed, progress = chunk.sequence, chunk.sequence.placed, []
        while sequence.held and sequence.held[0].picture.end <= chunk.end:
            del sequence.held[0]
        for computed, token in enumerate(tokens or [None], chunk.end):  # A chunk with no token is reported too.
            sequence.computed = computed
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
        """A quick `complete` for a chunk's one token. If there is more to report, it does nothing and returns False."""
        sequence, placed = chunk.sequence, chunk.sequence.placed
        if not sequence.is_plain or sequence.unreported_blocks or sequence.held:
            return False
        if token in placed.end_tokens or chunk.end + 1 >= placed.max_len:
            return False
        sequence.tokens.append(token)
        sequence.computed, sequence.suspect = chunk.end, False
        return True

    def let_go(self, sequence: Sequence, error: str | None = None, *, bad_logits: bool = False) -> Progress:
        """Drop a sequence, and return the report that this worker is done with its lease."""
        self._forget(sequence)
        lease, new_blocks = sequence.placed.lease, sequence.unreported_blocks
        return Progress(lease, sequence.computed, new_blocks, None, True, error, bad_logits=bad_logits)

    def let_go_of_all(self) -> list[Progress]:
        return [self.let_go(sequence) for sequence in list(self.sequences.values())]

    def _forget(self, sequence: Sequence) -> None:
        del self.sequences[sequence.placed.lease]
        sequence.is_gone = True

    def _can_follow(self, running: Collection[Chunk]) -> bool:
        """Whether the next step can be planned before the running one has given its tokens.

        A grammar, penalties and a bad word of several tokens need the real token. A suspect must run alone.
        """
        for chunk in running:
            sampling, bans = chunk.sequence.placed.sampling, chunk.sequence.bans
            if chunk.samples and (sampling.grammar or sampling.has_penalties or (bans and bans.looks_back)):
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
            may_wait=bool(place.pictures or sampling.grammar),
            is_plain=not (sampling.grammar or sampling.has_penalties or has_logprobs),
            bans=bans_of(place),
        )
        sequence.pictures_asked = sum(1 for picture in place.pictures if picture.end <= place.computed)
        while picture := sequence.unasked_picture:
            if (rows := self._embeddings.find(picture, place.computed)) is None:
                break
            sequence.held.append(HeldPicture(picture, embeddings=rows, is_cached=True))
            sequence.pictures_asked += 1
        return sequence

    def _room(self, sequence: Sequence) -> int:
        return len(sequence.blocks) * self._block_size
