"""Which replicas are wanted and where, as hosts come and go. It does no I/O and reads no clock.

The flags and `paddock scale` set each role's count. Late hosts can bring replicas beyond it, which go when they do;
below it, replicas are missing. A missing replica waits for an idle or a new host: on a busy one, the other workers
would have to restart to share their cores.
"""

import logging
from collections import Counter

from launcher.control.routing.router import Router
from launcher.control.supervision.supervisor import Supervisor
from launcher.planning.plan import HostSpec, Place, ReplicaPlan, lay_out, roles, with_counts
from launcher.protocol.events import note
from launcher.settings.config import MAX_WORKERS, Config

log = logging.getLogger(__name__)
_READING_LAG_S = 10.0  # A card's reading can be a few seconds old, and another host's comes later still.


class Capacity:
    def __init__(self, config: Config, supervisor: Supervisor, router: Router) -> None:
        self._config, self._supervisor, self._router = config, supervisor, router
        self._counts = {role: count for role, (count, _) in roles(config).items()}
        self.sites: dict[str, HostSpec] = {}
        self.leaving: set[str] = set()
        self.plans: list[ReplicaPlan] = []
        self.has_started = False
        self._last_seen: dict[tuple[str, frozenset[Place]], tuple[ReplicaPlan, float]] = {}

    @property
    def missing(self) -> int:
        return (Counter(self._counts) - self._placed()).total() if self.has_started else 0

    @property
    def has_served(self) -> bool:
        return self._supervisor.has_served

    @property
    def lately_placed(self) -> list[ReplicaPlan]:
        """The replicas whose memory the cards' readings may count, which includes those that have only just left."""
        return [plan for plan, _ in self._last_seen.values()]

    def count_pools(self, node: str) -> Counter[str]:
        """By device."""
        replicas = (each for each in self._supervisor.replicas.values() if each.node == node)
        return Counter(device for each in replicas if each.name in each.manager.pools for device in each.plan.devices)

    def try_out(self, asked: dict[str, int], only_on: set[str] | None = None) -> list[ReplicaPlan]:
        """The plans for these numbers of replicas. Other roles keep theirs. See `lay_out`."""
        config = with_counts(self._config, dict(Counter(self._counts) | self._placed()) | asked)
        return lay_out(config, self.sites, self.plans, only_on=only_on, reserved_names=self._supervisor.replicas)

    def scale(self, asked: dict[str, int], now: float) -> None:
        """The first call starts the replicas. Raises `Refused`."""
        plans = self.try_out(asked)
        self._counts, self.has_started = self._counts | asked, True
        self._follow(plans, now)

    def join(self, node: str, site: HostSpec, workers: int, now: float) -> None:
        """A late host takes missing replicas. If there are none for it, it brings `workers` more, or one replica."""
        self.sites[node] = site
        if not self.has_started:
            return
        plans, devices = self.try_out({}, {node}), len(site.inventory.devices)
        if not any(plan.node == node for plan in plans):
            sizes = {role: ranks for role, (_, ranks) in roles(self._config).items() if ranks <= devices}
            role = site.role or list(sizes)[-1]
            room = min(max(workers, sizes[role]), MAX_WORKERS - sum(len(plan.devices) for plan in plans))
            plans = self.try_out({role: self._placed()[role] + max(room, 0) // sizes[role]}, {node})
        self._follow(plans, now)

    def lose(self, node: str, cause: str, now: float) -> None:
        self.leaving.discard(node)
        self._supervisor.lose_host(node, cause, now)
        self._withdraw(node, now)

    def retire_hosts(self, now: float) -> list[str]:
        """Empty the hosts that want to leave, and return those that are now empty, and forgotten.

        Requests that have nowhere to move first get the time to finish.
        """
        self._note_replicas(now)
        gone = []
        for node in sorted(self.leaving):
            stayers = (each for each in self._router.replicas.values() if each.ready and each.node not in self.leaving)
            if any(stayers) or not self._router.journals:
                self._withdraw(node, now)
            if all(replica.node != node for replica in self._supervisor.replicas.values()):
                note("left", node, f"host {node} has left")
                self.lose(node, "left with its host", now)
                gone.append(node)
        return gone

    def _note_replicas(self, now: float) -> None:
        self._last_seen = {key: seen for key, seen in self._last_seen.items() if now - seen[1] < _READING_LAG_S}
        self._last_seen |= {
            (each.node, each.plan.places): (each.plan, now) for each in self._supervisor.replicas.values()
        }

    def _placed(self) -> Counter[str]:
        return Counter(plan.role for plan in self.plans if plan.node in self.sites)

    def _withdraw(self, node: str, now: float) -> None:
        if self.sites.pop(node, None) and self.has_started:
            idle = self.sites.keys() - self.leaving - {plan.node for plan in self.plans}
            self._follow(self.try_out({}, idle), now)

    def _follow(self, plans: list[ReplicaPlan], now: float) -> None:
        for node, workers in Counter(plan.node for plan in plans for _ in plan.devices).items():
            cores, where = self.sites[node].inventory.threads, node and f" on {node}"
            if workers > cores and any(plan.node == node and plan not in self.plans for plan in plans):
                log.warning("%d workers share %d core(s)%s, so each will be slower", workers, cores, where)
        self.plans = plans
        self._supervisor.set_plan(plans, awaits_hosts=self.missing > 0)
        self._supervisor.reconcile(now)
