"""Turns settings into a plan: which replicas run on which devices. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ipc.errors import Refused
from launcher.config import Config, flag

# Defaults that depend on the device. One never overrides what the user asked for.
DEVICE_DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": {"max_num_batched_tokens": 512, "gpu_memory_utilization": 0.4},
}


@dataclass(frozen=True)
class ReplicaPlan:
    name: str
    role: str
    devices: list[str]  # one for each rank
    cores: list[list[int]]


def resolve(config: Config) -> Config:
    """Fill in what depends on the device, and refuse settings that contradict each other."""
    device = "cpu" if config.device == "auto" else config.device
    if device not in DEVICE_DEFAULTS:
        raise Refused(f"This release of Paddock does not run on {device}: use --device cpu.")
    update = {name: value for name, value in DEVICE_DEFAULTS[device].items() if getattr(config, name) is None}
    update |= {"device": device, "served_model_name": config.served_model_name or config.model}
    if config.prefill or config.decode or config.prefill_tp or config.decode_tp:
        if not (config.prefill and config.decode):
            raise Refused("Split roles need both --prefill and --decode: give each a number of replicas.")
        if config.data_parallel_size:
            raise Refused("--data-parallel-size is for the mixed role: drop it, or drop --prefill and --decode.")
        update |= {name: getattr(config, name) or config.tensor_parallel_size for name in ("prefill_tp", "decode_tp")}
    else:
        update["data_parallel_size"] = config.data_parallel_size or 1
    if config.device_ids is not None and len(set(config.device_ids)) < len(config.device_ids):
        raise Refused("--device-ids names a device twice: list each once.")
    if config.swap_space is not None and config.num_cpu_blocks is not None:
        raise Refused("--swap-space and --num-cpu-blocks both size the host pool: give one of them.")
    if config.kvcache_storage_url and not config.kvcache_storage_backend:
        raise Refused("--kvcache-storage-url needs --kvcache-storage-backend, such as file or redis.")
    if config.kvcache_storage_backend and not config.enable_prefix_caching:
        raise Refused("A store is a tier of the prefix cache: drop --no-enable-prefix-caching, or drop the store.")
    module, _, name = config.runner.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise Refused(f"{flag('runner')} cannot be {config.runner!r}: write it as module:Class.")
    return config.model_copy(update=update)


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
