"""The controller's part of the cluster's status. The first launcher adds what the hosts report of each process."""

from collections import Counter

from launcher.control.state import State
from launcher.control.units import Manager, Phase, Replica, Unit
from launcher.protocol.events import Json


def describe(state: State) -> Json:
    replicas = sorted(state.replicas.values(), key=lambda each: (each.role == "decode", len(each.name), each.name))
    # A request in a hand-off is on two replicas, and counts once here.
    journals = [journal for journal in state.journals.values() if not (journal.ended or journal.deserted)]
    written = [lease for lease in state.leases.values() if lease.has_writer]
    computed, by_replica = {lease.journal for lease in written}, Counter(lease.replica for lease in written)
    tenants = {name: {"running": 0, "waiting": 0} for name in state.queue.shares}
    for journal in journals:
        tenants[journal.request.share.name]["running" if journal in computed else "waiting"] += 1
    running = sum(load["running"] for load in tenants.values())
    return {
        "is_whole": state.all_ready and not state.missing,
        "missing_replicas": state.missing,
        "drained": list(state.drained),
        "load": {"running": running, "waiting": len(journals) - running},
        "tenants": tenants,
        "cache_managers": [_manager(state, manager) for manager in state.managers.values()],
        "workers": [worker for replica in replicas for worker in _workers(state, replica, by_replica[replica])],
        "replicas": [_replica(state, replica, by_replica[replica]) for replica in replicas],
    }


def _replica(state: State, replica: Replica, running: int) -> Json:
    load = {"running": running, "waiting": replica.waiting if running < len(replica.leases) else 0}
    fingerprint = state.models[replica.model].spec.system_fingerprint
    return {"name": replica.name, **_unit(replica), **load, "system_fingerprint": fingerprint}


def _manager(state: State, manager: Manager) -> Json:
    backend, usage = state.config.kvcache_storage_backend, manager.usage
    return _process(state, manager.name, manager) | {
        "pools": [vars(pool) for pool in usage.pools],
        "store": {"backend": backend, "state": usage.store_state or "down"} if backend else None,
        "blocked_links": usage.blocked_links,
        "stuck_copies": usage.stuck_copies,
    }


def _workers(state: State, replica: Replica, running: int) -> list[Json]:
    shared = {"replica": replica.name, "running": running}
    return [
        _process(state, name, replica) | shared | {"rank": rank, "device": replica.plan.devices[rank]}
        for rank, name in enumerate(replica.processes)
    ]


def _process(state: State, name: str, unit: Unit) -> Json:
    ended = state.exits.get(name)
    return {"name": name, **_unit(unit), "failure": unit.failure, "last_exit": vars(ended) if ended else None}


def _unit(unit: Unit) -> Json:
    return {"role": unit.role, "node": unit.node, "state": _state_of(unit), "restarts": max(unit.starts - 1, 0)}


def _state_of(unit: Unit) -> str:
    if unit.phase is Phase.DRAINING:
        return "draining"
    if unit.phase is Phase.GIVEN_UP:
        return "failed"
    if unit.phase is Phase.READY or unit.serving_since is not None:  # It may be on its way to a new controller.
        return "ready"
    return "restarting" if unit.starts > 1 or unit.failure else "starting"
