"""Chooses what each step computes. It runs in a replica's rank 0, does no I/O, and knows no phases or roles."""

from dataclasses import dataclass, field

from ipc.leases import Grow, Grown, Place, Progress, Withdraw, blocks_wanted
from ipc.sampling import Token


@dataclass(eq=False)
class Sequence:
    placed: Place
    tokens: list[int]
    blocks: list[int]
    computed: int
    suspect: bool
    blocks_asked: int
    unreported_blocks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk:
    """Positions `[sequence.computed, end)` of one sequence."""

    sequence: Sequence
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)


class Scheduler:
    def __init__(self, block_size: int, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self._block_size, self._max_num_seqs, self._budget = block_size, max_num_seqs, max_num_batched_tokens
        self.sequences: dict[int, Sequence] = {}  # in order of arrival

    def handle(self, message: Place | Withdraw | Grown) -> list[Progress]:
        """Call it between steps only. Returns what to report."""
        sequence = self.sequences.get(message.lease)
        match message:
            case Place():
                tokens, blocks = list(message.tokens), list(message.blocks)
                sequence = Sequence(message, tokens, blocks, message.computed, message.suspect, len(blocks))
                self.sequences[message.lease] = sequence
            case Grown() if sequence:
                sequence.blocks += message.new_blocks
                sequence.unreported_blocks += message.new_blocks
            case Withdraw() if sequence:
                return [self._progress(sequence, None, let_go=True)]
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

    def plan(self) -> list[Chunk]:
        """Spend the token budget on the gaps between known and computed tokens. Without blocks, a sequence sits out."""
        gaps = {}
        for sequence in self.sequences.values():
            if gap := min(len(sequence.tokens), len(sequence.blocks) * self._block_size) - sequence.computed:
                gaps[sequence] = gap
        suspects = [sequence for sequence in gaps if sequence.suspect]
        # One-token gaps go first, so that a long prompt slows the open streams but never stops them.
        chosen = suspects[:1] or sorted(gaps, key=lambda sequence: gaps[sequence] > 1)[: self._max_num_seqs]
        chunks, budget = [], self._budget
        for sequence in chosen:
            if length := min(gaps[sequence], budget):
                chunks.append(Chunk(sequence, sequence.computed + length))
                budget -= length
        return chunks

    def complete(self, chunk: Chunk, token: Token | None) -> Progress:
        sequence = chunk.sequence
        sequence.computed = chunk.end
        if token is None:
            return self._progress(sequence, None, let_go=False)
        sequence.tokens.append(token.id)
        sequence.suspect = False
        finished = token.id in sequence.placed.end_tokens or len(sequence.tokens) >= sequence.placed.max_len
        return self._progress(sequence, token, let_go=finished)

    def fail(self, chunk: Chunk, error: str) -> Progress:
        return self._progress(chunk.sequence, None, let_go=True, error=error)

    def _progress(self, sequence: Sequence, token: Token | None, *, let_go: bool, error: str | None = None) -> Progress:
        if let_go:
            del self.sequences[sequence.placed.lease]
        new_blocks, sequence.unreported_blocks = sequence.unreported_blocks, []
        return Progress(sequence.placed.lease, sequence.computed, new_blocks, token, let_go, error)
