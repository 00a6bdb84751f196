"""Reads the supervisor's, the router's and the hosts' records. It asks no child, so no child can make it slow."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from launcher.control.routing.router import Router
from launcher.control.supervision.supervisor import Supervisor
from launcher.control.supervision.units import Phase, Unit
from launcher.host.links.roster import Hosts
from launcher.host.report import ProcessReport
from launcher.host.vitals import Vitals
from launcher.monitor.totals import Reading
from launcher.protocol.names import worker_name
from launcher.settings.config import Config

Json = dict[str, Any]
TIER_COUNTS = ("asked_tokens", "hit_tokens", "read_bytes", "written_bytes")
_STATES = {Phase.READY: "ready", Phase.DRAINING: "draining", Phase.GIVEN_UP: "failed"}


@dataclass
class Records:
    config: Config
    supervisor: Supervisor
    router: Router
    hosts: Hosts
    _dated_exits: dict[str, tuple[object, float]] = field(default_factory=dict)

    def describe(self) -> Json:
        """The parts of the snapshot that need no history."""
        reports = {host: host.report() for host in self.hosts.by_node.values()}
        named = {each.name: each for report in reports.values() for each in report.processes}
        backend = self.config.kvcache_storage_backend
        managers = [
            self._process(manager.name, manager, named)
            | {
                "pools": [vars(pool) for pool in manager.usage.pools],
                "store": {"backend": backend, "state": manager.usage.store_state or "down"} if backend else None,
                "blocked_links": manager.usage.blocked_links,
                "stuck_copies": manager.usage.stuck_copies,
            }
            for manager in self.supervisor.managers.values()
        ]
        replicas, workers = [], []
        for name in sorted(self.supervisor.replicas, key=lambda name: (name.startswith("decode"), len(name), name)):
            replica = self.supervisor.replicas[name]
            view = self.router.replicas[name]
            replicas.append(self._unit(replica) | {"name": name, "running": view.running, "waiting": view.waiting})
            counts = {
                "running": view.running,
                "computed_prompt_tokens": view.totals.computed_prompt_tokens,
                "generated_tokens": view.totals.generated_tokens,
            }
            for rank, device in enumerate(replica.plan.devices):
                place = {"replica": name, "rank": rank, "device": device}
                workers.append(self._process(worker_name(name, rank), replica, named) | place | counts)
        return {
            "hosts": [
                {
                    "name": host.name,
                    "address": host.address,
                    "state": host.state,
                    "cards": list(map(vars, report.cards)),
                }
                for host, report in reports.items()
            ],
            "cache_managers": managers,
            "workers": workers,
            "spares": [
                {"pid": each.pid, "node": host.name, "state": "ready" if each.has_imported else "starting"}
                | vars(each.vitals)
                for host, report in reports.items()
                for each in report.processes
                if not each.name
            ],
            "replicas": replicas,
        }

    def load(self) -> Json:
        """A request in a hand-off is on two replicas, and counts once here."""
        journals = [journal for journal in self.router.journals.values() if not (journal.ended or journal.deserted)]
        running = sum(any(lease.has_writer for lease in journal.leases) for journal in journals)
        return {"running": running, "waiting": len(journals) - running}

    def replica_counts(self) -> Iterator[Reading[str]]:
        for name, totals in self.router.totals.items():
            yield Reading(name, self.router, dict(vars(totals)))
        for name, restarts in self.supervisor.restarts.items():
            yield Reading(name, self.supervisor, {"restarts": restarts})

    def manager_counts(self) -> Iterator[Reading[str]]:
        for role, restarts in self.supervisor.manager_restarts.items():
            yield Reading(role, self.supervisor, {"restarts": restarts})
        for manager in self.supervisor.managers.values():
            if manager.phase is Phase.READY:
                yield Reading(manager.role, (manager, manager.starts), {"dropped_frames": manager.usage.dropped_frames})

    def tier_counts(self) -> Iterator[Reading[tuple[str, str]]]:
        for key, hits in self.router.hits.by_tier.items():
            yield Reading(key, self.router, dict(hits))
        for manager in self.supervisor.managers.values():
            for tier in manager.usage.tiers if manager.phase is Phase.READY else []:
                counts: dict[str, float] = {"read_bytes": tier.read_bytes, "written_bytes": tier.written_bytes}
                yield Reading((manager.role, tier.tier), (manager, manager.starts), counts)

    def _unit(self, unit: Unit) -> Json:
        state = _STATES.get(unit.phase, "restarting" if unit.starts > 1 or unit.failure else "starting")
        return {
            "role": unit.role,
            "node": unit.node or self.hosts.own.name,
            "state": state,
            "restarts": max(unit.starts - 1, 0),
        }

    def _process(self, name: str, unit: Unit, named: dict[str | None, ProcessReport]) -> Json:
        report = named.get(name)
        return {
            "name": name,
            "pid": report and report.pid,
            **self._unit(unit),
            "failure": unit.failure,
            "uptime_s": report and round(report.uptime_s, 1),
            "silent_s": report and round(report.silent_s, 1),
            **vars(report.vitals if report else Vitals()),
            "last_exit": self._last_exit(name),
        }

    def _last_exit(self, name: str) -> Json | None:
        """The supervisor's clock skips the launcher's stalls, so each exit is dated once, when it is first seen."""
        if not (ended := self.supervisor.exits.get(name)):
            return None
        if name not in self._dated_exits or self._dated_exits[name][0] is not ended:
            self._dated_exits[name] = ended, round(time.time() - self.supervisor.now + ended.at, 1)
        return {"cause": ended.cause, "time": self._dated_exits[name][1]}
