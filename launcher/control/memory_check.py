"""Refuses to add replicas that the free memory cannot hold. It goes by what the role's first replicas took."""

from collections import Counter

from ipc.errors import Refused
from ipc.sizes import readable
from launcher.control.state import Sizing, State
from launcher.planning.plan import Place, ReplicaPlan
from launcher.protocol.names import manager_name

_READING_LAG_S = 10.0  # A card's reading can be a few seconds old, and another host's comes later still.


class MemoryCheck:
    def __init__(self, state: State) -> None:
        self._state = state
        self._last_seen: dict[tuple[str, frozenset[Place]], tuple[ReplicaPlan, float]] = {}

    @property
    def _sizing(self) -> Sizing:
        return self._state.models[self._state.serving].sizing

    def note_replicas(self) -> None:
        """The cards' readings may still count the memory of a replica that has only just left."""
        now, replicas = self._state.now, self._state.replicas.values()
        self._last_seen = {key: seen for key, seen in self._last_seen.items() if now - seen[1] < _READING_LAG_S}
        self._last_seen |= {(each.node, each.plan.places): (each.plan, now) for each in replicas}

    def check(self, plans: list[ReplicaPlan]) -> None:
        """Refuse new replicas that their host's or their cards' memory cannot hold."""
        state = self._state
        self.note_replicas()
        for node, needed in (self._on_hosts(plans) - self._on_hosts(state.plans)).items():
            if needed > (free := state.hosts[node].memory.host_bytes):
                raise _too_little(needed, free, node)
        on_cards = self._on_cards(plans) - self._on_cards([plan for plan, _ in self._last_seen.values()])
        for node, host in state.hosts.items():
            for card in host.memory.cards:
                if card.total_bytes is None or card.used_bytes is None:
                    continue  # Then a pool that does not fit fails its own replica.
                if (needed := on_cards[node, card.device]) > (free := card.total_bytes - card.used_bytes):
                    raise _too_little(needed, free, f"{card.device} of {node}" if node else card.device)

    def _on_hosts(self, plans: list[ReplicaPlan]) -> Counter[str]:
        """The bytes that they take, by host."""
        taken: Counter[str] = Counter()
        for plan in plans:
            taken[plan.node] += self._sizing.host_bytes.get(manager_name(plan.role, plan.node), 0)
        return taken

    def _on_cards(self, plans: list[ReplicaPlan]) -> Counter[tuple[str, str]]:
        """The bytes that they take, by host and card."""
        taken: Counter[tuple[str, str]] = Counter()
        for plan in plans:
            for card in plan.devices:
                taken[plan.node, card] += self._sizing.card_bytes.get(manager_name(plan.role, plan.node), 0)
        return taken


def _too_little(needed: int, free: int, place: str) -> Refused:
    return Refused(
        f"The new replicas need {readable(needed)}, but {readable(free)} of memory is free{place and f' on {place}'}: "
        "free some, ask for fewer replicas, or start the cluster with smaller pools."
    )
