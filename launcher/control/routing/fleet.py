"""The replicas, indexed so that choosing one costs the same among eight as among hundreds."""

from collections import defaultdict
from collections.abc import Iterable

from launcher.control.units import Replica

_HOLDERS_WEIGHED = 8  # Of the replicas that hold a block, only so many are compared: the latest to gain it.


class Fleet:
    def __init__(self) -> None:
        # By role, then number of leases: the ready replicas, those that have waited longest first.
        self._by_load: defaultdict[str, dict[int, dict[Replica, None]]] = defaultdict(dict)
        self._filed_under: dict[Replica, int] = {}
        self._holders: defaultdict[str, dict[bytes, list[Replica]]] = defaultdict(dict)  # by role; a hint

    @property
    def ready_roles(self) -> list[str]:
        return [role for role, loads in self._by_load.items() if loads]

    def refile(self, replica: Replica) -> None:
        """Call it when a replica's number of leases has changed."""
        loads = self._by_load[replica.role]
        if (load := self._filed_under.pop(replica, None)) is not None:
            del loads[load][replica]
            if not loads[load]:
                del loads[load]
        if replica.takes_requests:
            load = self._filed_under[replica] = len(replica.leases)
            loads.setdefault(load, {})[replica] = None

    def set_ready(self, replica: Replica, ready: bool) -> None:
        """A newly ready replica is sorted in by its last lease and its name, so start-up's order decides nothing."""
        replica.takes_requests = ready
        self.refile(replica)
        if ready:
            loads, load = self._by_load[replica.role], len(replica.leases)
            loads[load] = dict.fromkeys(sorted(loads[load], key=lambda each: (each.last_lease, each.name)))

    def note_keys(self, replica: Replica, gained: Iterable[bytes], lost: Iterable[bytes]) -> None:
        holders = self._holders[replica.role]
        for key in replica.keys.intersection(lost):
            replica.keys.remove(key)
            holders[key].remove(replica)
            if not holders[key]:
                del holders[key]
        for key in gained:
            if key not in replica.keys:
                replica.keys.add(key)
                holders.setdefault(key, []).append(replica)

    def least_load(self, role: str) -> int:
        return min(self._by_load[role])

    def choose(self, role: str, keys: Iterable[bytes], max_load: float) -> Replica:
        """The replica that holds most of the prefix, unless it is much busier than others. Otherwise the least busy."""
        least = self.least_load(role)
        idlest = best = next(iter(self._by_load[role][least]))
        max_load = min(max_load, 1.5 * least + 2)
        for key in keys:
            if key in best.keys:
                continue
            holders = self._holders[role].get(key, [])[-_HOLDERS_WEIGHED:]
            if key in idlest.keys:
                holders.append(idlest)
            if not (able := [each for each in holders if each.takes_requests and len(each.leases) <= max_load]):
                break
            best = min(able, key=lambda each: len(each.leases))
        return best

    def find_lender(self, borrower: Replica, keys: list[bytes], blocks_held: int) -> Replica | None:
        """A replica on another host, if it has more of a prefix than the borrower's host has."""
        lender = None
        for key in keys[blocks_held:]:
            holders = [each for by_key in self._holders.values() for each in by_key.get(key, [])[-_HOLDERS_WEIGHED:]]
            if key in borrower.keys or any(each.manager is borrower.manager for each in holders):
                continue
            if not (remote := [each for each in holders if each.takes_requests and each.node != borrower.node]):
                break
            lender = remote[-1]
        return lender
