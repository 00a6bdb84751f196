"""The body of `/v1/cluster`. It is built from the launcher's own records, so no child can make it slow."""

import os
import socket
from dataclasses import asdict
from typing import Any

from launcher.config import Config
from launcher.names import worker_name
from launcher.routing.router import Router
from launcher.supervision.host import Host
from launcher.supervision.supervisor import Supervisor
from launcher.supervision.units import Phase, Unit

_STATES = {Phase.READY: "ready", Phase.DRAINING: "draining", Phase.GIVEN_UP: "failed"}


def take_snapshot(state: str, config: Config, supervisor: Supervisor, router: Router, host: Host) -> dict[str, Any]:
    node = socket.gethostname()

    def process(name: str, unit: Unit) -> dict[str, Any]:
        return {
            "name": name,
            "role": unit.role,
            "node": node,
            "pid": host.named[name].pid if name in host.named else None,
            "state": _STATES.get(unit.phase, "restarting" if unit.starts > 1 or unit.failure else "starting"),
            "restarts": max(unit.starts - 1, 0),
            "failure": unit.failure,
        }

    backend = config.kvcache_storage_backend
    managers = [
        process(manager.name, manager)
        | {
            "pools": [asdict(pool) for pool in manager.usage.pools],
            "store": {"backend": backend, "state": manager.usage.store_state or "down"} if backend else None,
        }
        for manager in supervisor.managers.values()
    ]
    workers = [
        process(worker_name(name, rank), replica)
        | {
            "replica": name,
            "rank": rank,
            "device": device,
            "running": router.replicas[name].running,
            "computed_prompt_tokens": router.replicas[name].totals.computed_prompt_tokens,
            "generated_tokens": router.replicas[name].totals.generated_tokens,
        }
        for name, replica in supervisor.replicas.items()
        for rank, device in enumerate(replica.plan.devices)
    ]
    return {
        "state": state,
        "model": config.served_model_name,
        "launcher": {"pid": os.getpid()},
        "cache_managers": managers,
        "workers": workers,
        "spares": [{"pid": each.pid, "state": "ready" if each.backlog is None else "starting"} for each in host.spares],
    }
