"""Turns settings into a plan: which replicas run on which devices of which hosts. It does no I/O."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from ipc.codec import message
from ipc.errors import Refused
from launcher.devices.inventory import Inventory
from launcher.settings.config import COUNT_SETTINGS, Config, roles

OWN_NODE = ""  # the first host
Place = tuple[str, int]  # a device, and one of its slots
AnyConfig = TypeVar("AnyConfig", bound=Config)


@message
class ReplicaPlan:
    name: str
    role: str
    devices: list[str]  # one for each rank
    cores: list[list[int]]
    node: str = OWN_NODE
    slots: list[int] = field(default_factory=list)  # for each rank, which of its device's slots it has
    threads: list[int] = field(default_factory=list)  # for each rank

    @property
    def places(self) -> frozenset[Place]:
        """What it has to itself on its host. Replicas that share a card differ in their slot."""
        return frozenset(_by_rank(self))


@dataclass(frozen=True)
class HostSpec:
    """A host, as the plan sees it."""

    inventory: Inventory
    role: str | None = None  # the only one that it takes


class _Share(NamedTuple):
    cores: list[int]
    threads: int


def worker_name(replica: str, rank: int) -> str:
    return f"{replica}.{rank}"


def runs_draft_model(role: str, rank: int) -> bool:
    """Whether such a worker has the draft model and its pool, if the cluster has one."""
    return rank == 0 and role != "prefill"


def count_workers(config: Config) -> int:
    return sum(replicas * ranks for replicas, ranks in roles(config).values())


def with_counts(config: AnyConfig, counts: dict[str, int]) -> AnyConfig:
    """`counts` is the number of replicas, by role."""
    return config.model_copy(update={COUNT_SETTINGS[role]: count for role, count in counts.items()})


def lay_out(
    config: Config,
    hosts: dict[str, HostSpec],
    running: Sequence[ReplicaPlan] = (),
    *,
    only_on: Collection[str] | None = None,
    reserved_names: Collection[str] = (),
) -> list[ReplicaPlan]:
    """Give every rank a device and cores. A running replica keeps its devices, while its host offers them.

    With `only_on`, new replicas go to those hosts, and any that do not fit are left out instead of refused.
    """
    running = [
        plan for plan in running if plan.node in hosts and {*plan.devices} <= {*hosts[plan.node].inventory.devices}
    ]
    plans: list[ReplicaPlan] = []
    # Those on hosts that take one role are the last to go, as no other role could use their devices.
    keepers = sorted(running, key=lambda plan: hosts[plan.node].role is None)
    for role, (count, _) in roles(config).items():
        plans += [plan for plan in keepers if plan.role == role][:count]
    free = {
        node: _free_slots(host.inventory, [plan for plan in plans if plan.node == node])
        for node, host in hosts.items()
        if only_on is None or node in only_on
    }

    def preference(node: str) -> tuple[bool, float]:
        return hosts[node].role is None, -sum(map(len, free[node].values())) / hosts[node].inventory.most_workers

    for role, (count, ranks) in roles(config).items():
        kept = {plan.name for plan in plans if plan.role == role}
        names = (name for i in itertools.count() if (name := f"{role}-{i}") not in kept and name not in reserved_names)
        for name in itertools.islice(names, count - len(kept)):
            if able := [node for node in free if hosts[node].role in (None, role) and len(free[node]) >= ranks]:
                node = min(able, key=preference)
                places = _take(free[node], ranks)
                plans.append(ReplicaPlan(name, role, list(places), [], node, list(places.values())))
            elif only_on is None:
                raise _no_room(config, hosts)
    shares = {node: _share_cores(host.inventory, [p for p in plans if p.node == node]) for node, host in hosts.items()}
    return [_with_shares(plan, shares[plan.node]) for plan in in_order(plans)]


def in_order(plans: Iterable[ReplicaPlan]) -> list[ReplicaPlan]:
    return sorted(plans, key=lambda plan: (list(COUNT_SETTINGS).index(plan.role), int(plan.name.rpartition("-")[2])))


def _by_rank(plan: ReplicaPlan) -> list[Place]:
    return list(zip(plan.devices, plan.slots or [0] * len(plan.devices), strict=True))


def _free_slots(inventory: Inventory, plans: list[ReplicaPlan]) -> dict[str, list[int]]:
    """By device. A full device is left out."""
    taken = {place for plan in plans for place in plan.places}
    return {
        device: slots
        for device in inventory.devices
        if (slots := [slot for slot in range(inventory.slots(device)) if (device, slot) not in taken])
    }


def _take(free: dict[str, list[int]], ranks: int) -> dict[str, int]:
    """A slot on each of `ranks` devices, as NCCL refuses two ranks on one card.

    Taking from those with the most free slots leaves room for the replicas that follow, if any choice does.
    """
    roomiest = sorted(free, key=lambda device: -len(free[device]))[:ranks]
    places = {device: slots.pop(0) for device, slots in free.items() if device in roomiest}
    for device in places:
        if not free[device]:
            del free[device]
    return places


def _share_cores(inventory: Inventory, plans: list[ReplicaPlan]) -> dict[Place, _Share]:
    """The workers whose devices are near the same cores split them evenly.

    Under a quota they split only the threads: other containers have the same cores, and would pick the same ones.
    """
    in_use = [place for plan in plans for place in plan.places]
    in_use.sort(key=lambda place: (inventory.devices.index(place[0]), place[1]))
    neighbours = defaultdict(list)
    for device, slot in in_use:
        neighbours[tuple(inventory.near_cores.get(device) or inventory.cores)].append((device, slot))
    shares = {}
    for cores, places in neighbours.items():
        for index, place in enumerate(places):
            own = _part(cores, index, len(places))
            if inventory.quota:
                threads = _part(range(inventory.quota), in_use.index(place), len(in_use))
                shares[place] = _Share(list(cores), min(len(threads), len(own)))
            else:
                shares[place] = _Share(own, len(own))
    return shares


def _part(items: Sequence[int], index: int, parts: int) -> list[int]:
    """It is never empty, so parts overlap if there are more of them than items."""
    first, end = index * len(items) // parts, (index + 1) * len(items) // parts
    return list(items[first : max(end, first + 1)])


def _with_shares(plan: ReplicaPlan, shares: dict[Place, _Share]) -> ReplicaPlan:
    own = [shares[place] for place in _by_rank(plan)]
    return replace(plan, cores=[share.cores for share in own], threads=[share.threads for share in own])


def _no_room(config: Config, hosts: dict[str, HostSpec]) -> Refused:
    def describe(node: str, host: HostSpec) -> str:
        inventory = host.inventory
        devices = ", ".join(each for each in inventory.devices for _ in range(inventory.slots(each))) or "none"
        return devices + (f" on {node}" if node else "") + (f" for {host.role}" if host.role else "")

    total = sum(host.inventory.most_workers for host in hosts.values())
    terms = ", each replica on one host" if len(hosts) > 1 else ""
    if any(host.inventory.shared for host in hosts.values()) and any(ranks > 1 for _, ranks in roles(config).values()):
        terms += ", with no two ranks of a replica on the same one"
    return Refused(
        f"This layout needs {count_workers(config)} devices{terms}, "
        f"but the cluster has {total} ({'; '.join(itertools.starmap(describe, hosts.items()))}): "
        "ask for fewer workers, or start it with more --device-ids."
    )
