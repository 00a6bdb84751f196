"""The plan and the status, as the command line prints them."""

from dataclasses import asdict
from typing import Any

from cache_manager.stores.registry import redact
from launcher.config import Config
from launcher.console import printable
from launcher.names import manager_name, worker_name
from launcher.plan import ReplicaPlan, roles


def describe_plan(config: Config, plans: list[ReplicaPlan]) -> dict[str, Any]:
    hidden = {"api_key": config.api_key and "***", "kvcache_storage_url": redact(config.kvcache_storage_url)}
    managers = [
        {
            "name": manager_name(role),
            "role": role,
            "device_pools": [device for plan in plans if plan.role == role for device in plan.devices],
            "host_pool": bool(config.swap_space or config.num_cpu_blocks),
            "store": config.kvcache_storage_backend,
        }
        for role in roles(config)
    ]
    return {"config": config.model_dump() | hidden, "replicas": list(map(asdict, plans)), "cache_managers": managers}


def format_plan(plan: dict[str, Any]) -> str:
    workers = [
        [worker_name(replica["name"], rank), replica["role"], device, ",".join(map(str, replica["cores"][rank]))]
        for replica in plan["replicas"]
        for rank, device in enumerate(replica["devices"])
    ]
    managers = [
        [each["name"], " ".join(each["device_pools"]), "yes" if each["host_pool"] else "no", each["store"]]
        for each in plan["cache_managers"]
    ]
    return "\n\n".join(
        [
            _table(["WORKER", "ROLE", "DEVICE", "CORES"], workers),
            _table(["CACHE MANAGER", "DEVICE POOLS", "HOST POOL", "STORE"], managers),
            _table(["SETTING", "VALUE"], [[name, value] for name, value in plan["config"].items()]),
        ]
    )


def format_status(snapshot: dict[str, Any]) -> str:
    managers, workers = snapshot["cache_managers"], snapshot["workers"]
    fields = ["name", "state", "pid", "restarts", "device", "running", "computed_prompt_tokens", "generated_tokens"]
    processes = [[each.get(field) for field in fields] for each in (*managers, *workers)]
    pools = [
        [manager["name"], *(pool[field] for field in ("tier", "device", "blocks", "used_blocks", "cached_blocks"))]
        for manager in managers
        for pool in manager["pools"]
    ]
    notes = [
        f"{each['name']}: store {each['store']['backend']} is {each['store']['state']}"
        for each in managers
        if each["store"]
    ]
    notes += dict.fromkeys(each["failure"] for each in (*managers, *workers) if each["failure"])
    parts = [
        printable(f"{snapshot['model']}: {snapshot['state']}"),
        _table(["PROCESS", "STATE", "PID", "RESTARTS", "DEVICE", "RUNNING", "TOKENS IN", "TOKENS OUT"], processes),
        _table(["POOL OWNER", "TIER", "DEVICE", "BLOCKS", "USED", "CACHED"], pools),
        printable("\n".join(notes)),
    ]
    return "\n\n".join(filter(None, parts))


def _table(header: list[str], rows: list[list[Any]]) -> str:
    cells = [header, *([printable("-" if value in (None, "") else str(value)) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
    return "\n".join(lines) if rows else ""
