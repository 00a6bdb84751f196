"""Who comes first in a pool that is too small for all: tenants by blocks and weight, then priority, requests, age."""

from collections import Counter
from collections.abc import Iterable

from cache_manager.records import Allocation, PoolAccount


class Precedence:
    """Ranks a pool's leases as they are when it is made."""

    def __init__(self, pool: PoolAccount) -> None:
        self._pool = pool
        self._blocks, self._requests_leases = Counter[str](), Counter[int]()
        for lease in pool.admitted:
            owner = lease.opened.owner
            self._blocks[owner.tenant] += len(lease.blocks)
            self._requests_leases[owner.request] += 1

    def waiting(self) -> list[Allocation]:
        """In the order of their admission. Each is ranked as if those before it had been admitted."""
        blocks, leases, turns, shares = self._blocks.copy(), self._requests_leases.copy(), {}, {}
        for lease in self._pool.waiting:
            owner = lease.opened.owner
            turns[lease] = owner.priority, leases[owner.request]
            leases[owner.request] += 1
        for lease in sorted(turns, key=turns.__getitem__):
            owner = lease.opened.owner
            shares[lease] = not lease.opened.urgent, blocks[owner.tenant] / owner.weight, lease.opened.arrival
            blocks[owner.tenant] += len(lease.keys) + 1
        return sorted(shares, key=shares.__getitem__)

    def last(self, leases: Iterable[Allocation]) -> Allocation | None:
        return max(leases, key=self._rank, default=None)

    def owing(self, waiting: Allocation, needed: int) -> Allocation | None:
        """The lease that is to give way to one that waits for so many blocks, if any is."""
        return self.last(
            each for each in self._pool.admitted if each.may_give_way and self._owes(each, waiting, needed)
        )

    def _rank(self, lease: Allocation) -> tuple[float, ...]:
        opened, owner = lease.opened, lease.opened.owner
        share = self._blocks[owner.tenant] / owner.weight
        return not opened.urgent, share, owner.priority, self._requests_leases[owner.request], opened.arrival, lease.id

    def _owes(self, lease: Allocation, waiting: Allocation, needed: int) -> bool:
        """Whether `lease` should give way to `waiting`. The margins keep the two from then trading places again."""
        holder, claimant = lease.opened.owner, waiting.opened.owner
        if lease.opened.urgent:
            return False
        if holder.tenant == claimant.tenant:
            if holder.priority != claimant.priority:
                return holder.priority > claimant.priority
            return self._requests_leases[holder.request] >= self._requests_leases[claimant.request] + 2
        held, claimed = self._blocks[holder.tenant], self._blocks[claimant.tenant]
        if not claimed:  # No weight keeps a tenant out altogether.
            return len(waiting.keys) + 1 < held - 1
        left = held - len(lease.blocks)
        return (claimed + needed) / claimant.weight <= left / holder.weight
