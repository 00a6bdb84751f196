"""Turns settings into a plan: which replicas run on which devices of which hosts. It does no I/O."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ipc.codec import message
from ipc.errors import Refused
from launcher.config import COUNT_SETTINGS, Config
from launcher.devices.inventory import Inventory

OWN_NODE = ""  # the launcher's host


@message
class ReplicaPlan:
    name: str
    role: str
    devices: list[str]  # one for each rank
    cores: list[list[int]]
    node: str = OWN_NODE


@dataclass(frozen=True)
class Site:
    """A host, as the plan sees it."""

    inventory: Inventory
    role: str | None = None  # the only one that it takes


def roles(config: Config) -> dict[str, tuple[int, int]]:
    """Each role's number of replicas, and of ranks in each, for resolved settings."""
    every = {
        "mixed": (config.data_parallel_size, config.tensor_parallel_size),
        "prefill": (config.prefill, config.prefill_tp),
        "decode": (config.decode, config.decode_tp),
    }
    return {role: (replicas, ranks) for role, (replicas, ranks) in every.items() if replicas and ranks}


def count_workers(config: Config) -> int:
    return sum(replicas * ranks for replicas, ranks in roles(config).values())


def with_counts(config: Config, counts: dict[str, int]) -> Config:
    """`counts` is the number of replicas, by role."""
    return config.model_copy(update={COUNT_SETTINGS[role]: count for role, count in counts.items()})


def lay_out(
    config: Config,
    sites: dict[str, Site],
    running: Sequence[ReplicaPlan] = (),
    *,
    only_on: Collection[str] | None = None,
    reserved_names: Collection[str] = (),
) -> list[ReplicaPlan]:
    """Give every rank a device and cores. A running replica keeps its devices, unless its host has gone.

    With `only_on`, new replicas go to those hosts, and any that do not fit are left out instead of refused.
    """
    plans: list[ReplicaPlan] = []
    for role, (count, _) in roles(config).items():
        plans += [plan for plan in running if plan.role == role and plan.node in sites][:count]
    taken = {(plan.node, device) for plan in plans for device in plan.devices}
    free = {
        node: [device for device in site.inventory.devices if (node, device) not in taken]
        for node, site in sites.items()
        if only_on is None or node in only_on
    }

    def preference(node: str) -> tuple[bool, float]:
        return sites[node].role is None, -len(free[node]) / len(sites[node].inventory.devices)

    for role, (count, ranks) in roles(config).items():
        kept = {plan.name for plan in plans if plan.role == role}
        names = (name for i in itertools.count() if (name := f"{role}-{i}") not in kept and name not in reserved_names)
        for name in itertools.islice(names, count - len(kept)):
            if able := [node for node in free if sites[node].role in (None, role) and len(free[node]) >= ranks]:
                node = min(able, key=preference)
                plans.append(ReplicaPlan(name, role, free[node][:ranks], [], node))
                del free[node][:ranks]
            elif only_on is None:
                raise _no_room(config, sites)
    plans.sort(key=lambda plan: (list(COUNT_SETTINGS).index(plan.role), int(plan.name.rpartition("-")[2])))
    shares = {node: _share_cores(site.inventory, [p for p in plans if p.node == node]) for node, site in sites.items()}
    return [replace(plan, cores=[shares[plan.node][device] for device in plan.devices]) for plan in plans]


def _share_cores(inventory: Inventory, plans: list[ReplicaPlan]) -> dict[str, list[int]]:
    """The devices in use that are near the same cores split them evenly."""
    in_use = {device for plan in plans for device in plan.devices}
    neighbours = defaultdict(list)
    for device in filter(in_use.__contains__, inventory.devices):
        neighbours[tuple(inventory.near_cores.get(device) or inventory.cores)].append(device)
    shares = {}
    for cores, devices in neighbours.items():
        for index, device in enumerate(devices):
            first, end = index * len(cores) // len(devices), (index + 1) * len(cores) // len(devices)
            shares[device] = list(cores[first : max(end, first + 1)])
    return shares


def _no_room(config: Config, sites: dict[str, Site]) -> Refused:
    def describe(node: str, site: Site) -> str:
        devices = ", ".join(site.inventory.devices) or "none"
        return devices + (f" on {node}" if node else "") + (f" for {site.role}" if site.role else "")

    total = sum(len(site.inventory.devices) for site in sites.values())
    return Refused(
        f"This layout needs {count_workers(config)} devices{', each replica on one host' if len(sites) > 1 else ''}, "
        f"but the cluster has {total} ({'; '.join(itertools.starmap(describe, sites.items()))}): "
        "ask for fewer workers, or start it with more --device-ids."
    )
