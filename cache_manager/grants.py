"""Who may map each device pool."""

from ipc.memory import PoolHandle
from ipc.messages import ClaimRefused, Grant, PoolClaim, Pools


class Grants:
    """A pool has one holder at a time, known by its incarnation."""

    def __init__(self) -> None:
        self._pools: dict[str, Pools] = {}
        self._drafts: dict[str, PoolHandle | None] = {}
        self._holders: dict[str, dict[int, int]] = {}

    def offer(self, pools: Pools, draft: PoolHandle | None = None) -> None:
        """Open a replica's pools to new claims, unless it is the same start of the replica that still holds them."""
        if self._pools.get(pools.replica) == pools:
            return
        self._pools[pools.replica], self._holders[pools.replica] = pools, {}
        self._drafts[pools.replica] = draft

    def withdraw(self, replica: str) -> None:
        for by_replica in (self._pools, self._drafts, self._holders):
            by_replica.pop(replica, None)

    def claim(self, incarnation: int, claim: PoolClaim) -> Grant | ClaimRefused:
        pools = self._pools.get(claim.replica)
        if pools is None or not 0 <= claim.rank < len(pools.handles):
            return ClaimRefused(f"there is no pool for rank {claim.rank} of {claim.replica}")
        if self._holders[claim.replica].setdefault(claim.rank, incarnation) != incarnation:
            return ClaimRefused(f"a live worker holds the pool of rank {claim.rank} of {claim.replica}")
        return Grant(pools.handles[claim.rank], None if claim.rank else self._drafts[claim.replica])

    def leader(self, replica: str) -> int | None:
        return self._holders.get(replica, {}).get(0)
