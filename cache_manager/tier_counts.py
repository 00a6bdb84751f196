"""Counts, for the metrics, what has been found in each tier and what has been copied into and out of it."""

from collections import Counter
from collections.abc import Container

from cache_manager.transfer import HOST, Location, Transfer
from ipc.leases import Source
from ipc.messages import TIERS, TierUsage


class TierCounts:
    def __init__(self, own_pools: Container[str], block_size: int, *, has_host_pool: bool) -> None:
        """`own_pools` names this cache manager's device pools. The ledger goes on adding and removing them."""
        self._own_pools, self._block_size, self._has_host_pool = own_pools, block_size, has_host_pool
        self._read_blocks: Counter[str] = Counter()
        self._written_blocks: Counter[str] = Counter()

    def found(self, origins: list[Location], count: int, source: Source | None) -> dict[str, int]:
        """How many of a new lease's `count` tokens each tier had. Those that its source gave it are not hits."""
        size, given = self._block_size, source.count if source else 0
        found = {"device": 0} | ({HOST: 0} if self._has_host_pool else {})
        for i, place in enumerate(origins):
            if (tokens := min((i + 1) * size, count) - max(i * size, given)) > 0:
                found[self._tier(place)] = found.get(self._tier(place), 0) + tokens
        return found

    def note_transfer(self, transfer: Transfer, blocks_read: int) -> None:
        for source, target in transfer.copies:
            self._note_copy(self._tier(source), self._tier(target), 1)
        self._note_copy("store", "device", blocks_read)
        self._note_copy("device", "store", len(transfer.write.places) if transfer.write else 0)

    def usage(self, block_bytes: int) -> list[TierUsage]:
        return [
            TierUsage(tier, self._read_blocks[tier] * block_bytes, self._written_blocks[tier] * block_bytes)
            for tier in TIERS
        ]

    def _note_copy(self, source: str, target: str, blocks: int) -> None:
        self._read_blocks[source] += blocks
        self._written_blocks[target] += blocks

    def _tier(self, place: Location) -> str:
        if place.pool == HOST:
            return HOST
        return "device" if place.pool in self._own_pools else "peer"
