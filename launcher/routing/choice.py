"""Which replica gets a request."""

from cache_manager.keys import chain
from launcher.routing.journal import Journal, ReplicaView


def choose_replica(candidates: list[ReplicaView], journal: Journal, block_size: int) -> ReplicaView:
    """The one that holds most of its prefix, unless that is much busier. Then the least busy, taking turns."""
    least = min(len(replica.leases) for replica in candidates)
    best = [replica for replica in candidates if len(replica.leases) <= 1.5 * least + 2]
    for key in chain(journal.root, journal.tokens, block_size):
        holders = [replica for replica in best if key in replica.keys]
        best = holders or best
        if len(holders) <= 1:
            break
    return min(best, key=lambda replica: (len(replica.leases), replica.last_lease))
