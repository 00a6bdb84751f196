"""Turns settings into a plan: which replicas run on which devices. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from ipc.errors import Refused
from launcher.config import Config


@dataclass(frozen=True)
class ReplicaPlan:
    name: str
    role: str
    devices: list[str]  # one for each rank
    cores: list[list[int]]
    node: str = ""  # Empty for the launcher's own host.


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


def list_devices(config: Config, cores: list[int]) -> list[str]:
    """A CPU device is a share of the cores. There is one for each core, or for each worker if those are more."""
    ids = range(max(len(cores), count_workers(config))) if config.device_ids is None else config.device_ids
    return [f"{config.device}:{index}" for index in ids]


def lay_out(
    config: Config, devices: list[str], cores: list[int], running: Sequence[ReplicaPlan] = ()
) -> list[ReplicaPlan]:
    """Give every rank a device, and split the cores among those in use. A running replica keeps its devices."""
    if (workers := count_workers(config)) > len(devices):
        raise Refused(
            f"This layout needs {workers} devices, but the cluster has {len(devices)} ({', '.join(devices)}): "
            "ask for fewer workers, or start it with more --device-ids."
        )
    wanted = [(f"{role}-{i}", role, ranks) for role, (count, ranks) in roles(config).items() for i in range(count)]
    taken = {plan.name: plan.devices for plan in running if any(plan.name == name for name, _, _ in wanted)}
    free = iter([device for device in devices if not any(device in held for held in taken.values())])
    taken = {name: taken.get(name) or [next(free) for _ in range(ranks)] for name, _, ranks in wanted}
    in_use = [device for device in devices if any(device in held for held in taken.values())]
    shares = {}
    for index, device in enumerate(in_use):
        first, end = index * len(cores) // workers, (index + 1) * len(cores) // workers
        shares[device] = cores[first : max(end, first + 1)]
    return [ReplicaPlan(name, role, taken[name], [shares[each] for each in taken[name]]) for name, role, _ in wanted]
