"""The snapshot's lists of processes: what the controller last said of them, joined with what their hosts report."""

import time
from typing import NamedTuple

from launcher.protocol.events import Json
from launcher.protocol.hosts import HostReport, ProcessReport, ServiceReport, Vitals
from launcher.protocol.names import CONTROLLER, CONTROLLER_MODULE, WORKER_MODULE, is_front_end, on_node


class HostView(NamedTuple):
    node: str
    name: str  # for people. The first host's node is empty.
    address: str
    state: str
    report: HostReport


class ProcessLists:
    def __init__(self) -> None:
        self._dated_exits: dict[str, tuple[object, float]] = {}

    def describe(self, view: Json, hosts: list[HostView], now: float) -> Json:
        """`now` is on the controller's clock."""
        reports = {(host.node, each.name): each for host in hosts for each in host.report.processes}

        def with_host(unit: Json) -> Json:
            return unit | {"node": unit["node"] or hosts[0].name}

        def process(unit: Json) -> Json:
            ended = unit["last_exit"]
            last_exit = self._date(unit["name"], ended["cause"], ended["at"], now - ended["at"]) if ended else None
            return with_host(unit) | _signs(reports.get((unit["node"], unit["name"]))) | {"last_exit": last_exit}

        services = [
            self._service(host, each, reports.get((host.node, each.name)))
            for host in hosts
            for each in host.report.services
        ]
        units = [*services, *view.get("cache_managers", []), *view.get("workers", [])]
        for name in self._dated_exits.keys() - {each["name"] for each in units}:
            del self._dated_exits[name]
        controller = next(each for each in services if each["name"] == CONTROLLER)
        return {
            "hosts": [_host(host) for host in hosts],
            "controller": controller | {"spare": next(iter(_spares(hosts[0], CONTROLLER_MODULE)), None)},
            "front_ends": [each for each in services if is_front_end(each["name"])],
            "cache_managers": list(map(process, view.get("cache_managers", []))),
            "workers": list(map(process, view.get("workers", []))),
            "spares": [spare for host in hosts for spare in _spares(host, WORKER_MODULE)],
            "replicas": list(map(with_host, view.get("replicas", []))),
        }

    def _service(self, host: HostView, service: ServiceReport, report: ProcessReport | None) -> Json:
        name, cause = on_node(service.name, host.node), service.last_exit
        return {
            "name": name,
            "role": service.name.partition("-")[0],
            "node": host.name,
            "state": service.state,
            "restarts": service.restarts,
            **_signs(report),
            "last_exit": self._date(name, cause, service.restarts, service.since_exit_s) if cause else None,
        }

    def _date(self, name: str, cause: str, which: object, ago_s: float) -> Json:
        """The controller's clock skips the launcher's stalls, so each exit is dated once, when it is first seen."""
        if name not in self._dated_exits or self._dated_exits[name][0] != which:
            self._dated_exits[name] = which, round(time.time() - ago_s, 1)
        return {"cause": cause, "time": self._dated_exits[name][1]}


def _signs(report: ProcessReport | None) -> Json:
    return {
        "pid": report.pid if report else None,
        "uptime_s": round(report.uptime_s, 1) if report else None,
        "silent_s": round(report.silent_s, 1) if report else None,
        **vars(report.vitals if report else Vitals()),
    }


def _host(host: HostView) -> Json:
    cards = list(map(vars, host.report.cards))
    return {"name": host.name, "address": host.address, "state": host.state, "cards": cards}


def _spares(host: HostView, module: str) -> list[Json]:
    return [
        {"pid": each.pid, "node": host.name, "state": "ready" if each.has_imported else "starting"} | vars(each.vitals)
        for each in host.report.processes
        if each.kind == module and not each.name
    ]
