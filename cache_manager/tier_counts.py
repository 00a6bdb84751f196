"""What has been copied into and out of each tier."""

from collections import Counter

from ipc.messages import TIERS, TierUsage


class TierCounts:
    def __init__(self) -> None:
        self._read_blocks: Counter[str] = Counter()
        self._written_blocks: Counter[str] = Counter()

    def note_copy(self, source: str, target: str, blocks: int = 1) -> None:
        self._read_blocks[source] += blocks
        self._written_blocks[target] += blocks

    def usage(self, block_bytes: int) -> list[TierUsage]:
        return [
            TierUsage(tier, self._read_blocks[tier] * block_bytes, self._written_blocks[tier] * block_bytes)
            for tier in TIERS
        ]
