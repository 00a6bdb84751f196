"""`paddock serve --dry-run`: what a start would do, worked out with no card, no Paddle and no weights."""

from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from pydantic_core import to_jsonable_python

from cache_manager.stores.registry import redact
from ipc.errors import Refused
from ipc.messages import DRAFT
from launcher.cli.memory_report import describe_memory, describe_unknown_memory
from launcher.devices.cards import card_sizes
from launcher.devices.discovery import require
from launcher.devices.inventory import Inventory, assume_inventory, take_inventory
from launcher.devices.machine import free_memory
from launcher.frontend.model import load_model
from launcher.model.files import ModelFiles, prepare_model
from launcher.model.texts import read_texts
from launcher.planning.footprint import Footprint, host_room
from launcher.planning.plan import (
    OWN_NODE,
    HostSpec,
    ReplicaPlan,
    count_workers,
    lay_out,
    runs_draft_model,
    with_counts,
    worker_name,
)
from launcher.planning.sizing import kv_shapes, shorten_to_fit, size_pools
from launcher.protocol.names import front_end_name, manager_name
from launcher.settings.config import BUILT_IN_RUNNER, Config, roles
from launcher.settings.rules import Default, Resolved, count_front_ends, has_other_hosts
from worker.models.schemes import FOUND_UNQUANTIZED
from worker.models.spec import describe


def make_plan(config: Config) -> dict[str, Any]:
    inventory, sizes, notes = _survey(config)
    replicas = lay_out(config, {OWN_NODE: HostSpec(inventory)}, only_on=[OWN_NODE] if has_other_hosts(config) else None)
    if has_other_hosts(config):
        notes.append("This is only this host's part: replicas are placed on other hosts as those join.")
    files = prepare_model(config, weights=False)
    notes += _check_files(config, files)
    if config.runner == BUILT_IN_RUNNER:
        if replicas and config.device == "cpu":
            _refuse_cpu_pools(files, replicas)
        footprint = Footprint(files.settings, files.config, replicas, inventory, sizes, host_room(config))
        memory, shortened = describe_memory(footprint), footprint.shortened
    else:
        memory = describe_unknown_memory(files.settings, replicas, inventory, sizes, host_room(config))
        blocks = config.num_gpu_blocks_override
        shortened = shorten_to_fit(files.settings, blocks) if blocks else None
    config = _with_length(files.settings, shortened)
    hidden = {"api_key": "***" if config.api_key else None, "kvcache_storage_url": redact(config.kvcache_storage_url)}
    managers = [
        {
            "name": manager_name(role),
            "role": role,
            "device_pools": devices,
            "draft_pools": [
                plan.devices[0] for plan in replicas if plan.role == role and config.draft and runs_draft_model(role, 0)
            ],
            "host_pool": bool(config.swap_space or config.num_cpu_blocks),
            "store": config.kvcache_storage_backend,
        }
        for role in roles(config)
        if (devices := [device for plan in replicas if plan.role == role for device in plan.devices])
    ]
    processes = _list_processes(replicas, managers, inventory)
    front_ends = count_front_ends(config, count_workers(config), inventory.threads)
    return {
        "config": config.model_dump() | hidden,
        "replicas": list(map(asdict, replicas)),
        "cache_managers": managers,
        "processes": processes,
        "front_ends": list(map(front_end_name, range(front_ends))),
        "pools": [pool for manager in managers for pool in _list_pools(manager, processes)],
        "rules": [
            {"setting": each.setting, "value": to_jsonable_python(each.value), "reason": each.reason}
            for each in config.choices
        ],
        "notes": notes,
        "memory": memory,
    }


def _survey(config: Config) -> tuple[Inventory, dict[str, int], list[str]]:
    """This host's devices, the sizes of those cards that give one, and notes."""
    wanted, sizes = (config.device, config.device_ids, count_workers(config)), {}
    try:
        if config.device_ids != []:
            require(config.device, built_in_runner=config.runner == BUILT_IN_RUNNER)
        inventory = take_inventory(*wanted)
        return inventory, card_sizes(inventory), []
    except Refused as refusal:
        with suppress(Refused):  # Cards give their size before the right build of Paddle is installed.
            sizes = card_sizes(take_inventory(*wanted))
        return assume_inventory(*wanted), sizes, [f"The cards are assumed. A real start would be refused: {refusal}"]


def _check_files(config: Config, files: ModelFiles) -> list[str]:
    """Refuse a bad tokenizer or template, as a real start would. Returns notes on what is not here yet."""
    notes, has_weights = [], any(files.folder.glob("*.safetensors"))
    if files.commit or has_weights or (files.folder / "tokenizer.json").exists():
        load_model(read_texts(files.settings, files.folder, files.config, files.vocab_size))
    else:
        notes.append("The folder has neither weights nor a tokenizer.json, and a real start needs both.")
    if files.quantization and not config.quantization and FOUND_UNQUANTIZED not in files.config:
        notes.append("The weights were not read, so their bytes assume that every layer is quantized.")
    return notes


def _refuse_cpu_pools(files: ModelFiles, replicas: list[ReplicaPlan]) -> None:
    """Pools that would not fit even without the weights are a refused configuration."""
    config = with_counts(files.settings, dict.fromkeys(roles(files.settings), 0) | Counter(p.role for p in replicas))
    size_pools(config, kv_shapes(config, describe(files.config)), free_memory())


def _with_length(config: Resolved, choice: Default | None) -> Resolved:
    """`choice` lowers --max-model-len as far as is known before a worker has loaded."""
    if not config.may_shorten:
        return config
    choice = choice or Default("max_model_len", config.max_model_len, "it is the model's own")
    if not config.num_gpu_blocks_override:
        choice = replace(choice, reason=f"{choice.reason}; a start goes lower if the loaded workers leave less room")
    return config.model_copy(update={"max_model_len": choice.value, "choices": [*config.choices, choice]})


def _list_processes(
    replicas: list[ReplicaPlan], managers: list[dict[str, Any]], inventory: Inventory
) -> list[dict[str, Any]]:
    rows: list[tuple[object, ...]] = [
        (worker_name(plan.name, rank), "worker", plan.role, [device], plan.cores[rank], plan.threads[rank])
        for plan in replicas
        for rank, device in enumerate(plan.devices)
    ]
    rows += [
        (each["name"], "cache manager", each["role"], each["device_pools"], inventory.cores, None) for each in managers
    ]
    keys = "name", "kind", "role", "devices", "cores", "threads"
    return [dict(zip(keys, row, strict=True), environment=inventory.environment) for row in rows]


def _list_pools(manager: dict[str, Any], processes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    workers = [each for each in processes if each["kind"] == "worker" and each["role"] == manager["role"]]
    places = [("device", each["devices"][0], [each["name"]]) for each in workers]
    leaders = [each for each in workers if each["name"].endswith(".0")] if manager["draft_pools"] else []
    places += [(DRAFT, each["devices"][0], [each["name"]]) for each in leaders]
    places += [("host", "memory", [])] if manager["host_pool"] else []
    places += [("store", manager["store"], [])] if manager["store"] else []
    return [
        {"tier": tier, "place": place, "role": manager["role"], "owner": manager["name"], "mapped_by": mapped_by}
        for tier, place, mapped_by in places
    ]
