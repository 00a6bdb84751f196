"""What each tier has been asked for, has found, and has moved."""

from collections import Counter

from ipc.messages import TierUsage

TIERS = ("device", "host", "peer", "store")


class TierCounts:
    def __init__(self) -> None:
        self.asked_tokens: Counter[str] = Counter()
        self.hit_tokens: Counter[str] = Counter()
        self.read_blocks: Counter[str] = Counter()
        self.written_blocks: Counter[str] = Counter()

    def note_search(self, tokens: int, found: dict[str, int]) -> None:
        """`found` has the tiers that were searched, nearest first. Each is asked for what those before it lacked."""
        for tier, count in found.items():
            self.asked_tokens[tier] += tokens
            self.hit_tokens[tier] += count
            tokens -= count

    def note_copy(self, source: str, target: str, blocks: int = 1) -> None:
        self.read_blocks[source] += blocks
        self.written_blocks[target] += blocks

    def usage(self, block_bytes: int) -> list[TierUsage]:
        return [
            TierUsage(
                tier,
                self.asked_tokens[tier],
                self.hit_tokens[tier],
                self.read_blocks[tier] * block_bytes,
                self.written_blocks[tier] * block_bytes,
            )
            for tier in TIERS
        ]
