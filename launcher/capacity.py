"""How many replicas are wanted and where, as hosts come and go. It does no I/O.

A host's loss moves no replica onto a busy host, whose own workers would have to restart to share their cores. The
replica is missing until an idle or a new host takes it, or until `paddock scale` says otherwise.
"""

from collections import Counter
from collections.abc import Collection

from launcher.config import MAX_WORKERS, Config
from launcher.plan import ReplicaPlan, Site, count_workers, lay_out, roles, with_counts


class Capacity:
    def __init__(self, config: Config, names_in_use: Collection[str]) -> None:
        self.config = config  # Its numbers of replicas are those now wanted.
        self.sites: dict[str, Site] = {}
        self.plans: list[ReplicaPlan] = []
        self.has_started = False
        self._names_in_use = names_in_use  # a live view, with the replicas that are still leaving

    @property
    def missing(self) -> int:
        return sum(count for count, _ in roles(self.config).values()) - len(self.plans)

    def try_out(self, config: Config, only_on: Collection[str] | None = None) -> list[ReplicaPlan]:
        return lay_out(config, self.sites, self.plans, only_on=only_on, reserved_names=self._names_in_use)

    def adopt(self, config: Config, plans: list[ReplicaPlan]) -> None:
        self.config, self.plans, self.has_started = config, plans, True

    def add(self, node: str, site: Site, workers: int) -> None:
        """A late host takes missing replicas. If there are none for it, it brings `workers` more, or one replica."""
        self.sites[node] = site
        if not self.has_started:
            return
        self.plans = self.try_out(self.config, [node])
        if not any(plan.node == node for plan in self.plans):
            role = site.role or list(roles(self.config))[-1]
            count, ranks = roles(self.config)[role]
            room = min(max(workers, ranks), len(site.inventory.devices), MAX_WORKERS - count_workers(self.config))
            self.config = with_counts(self.config, {role: count + max(room, 0) // ranks})
            self.plans = self.try_out(self.config, [node])

    def drop(self, node: str, *, for_good: bool) -> None:
        """A host that leaves on purpose takes its replicas out of the count, which keeps one for each role."""
        if self.sites.pop(node, None) is None or not self.has_started:
            return
        if for_good:
            gone = Counter(plan.role for plan in self.plans if plan.node == node)
            counts = {role: max(count - gone[role], 1) for role, (count, _) in roles(self.config).items()}
            self.config = with_counts(self.config, counts)
        self.plans = self.try_out(self.config, self.sites.keys() - {plan.node for plan in self.plans})
