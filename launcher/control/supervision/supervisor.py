"""Compares the processes that are wanted with those that run, and corrects. It does no I/O and reads no clock."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ipc.errors import Refused
from ipc.leases import Filled, Preempt, Report
from ipc.messages import Attach, Listening, Loaded, Manage, NoPools, OpenPools, Pools, PoolsClosed, Ready, Usage
from launcher.control.routing.router import Router
from launcher.control.supervision.budget import RestartBudget
from launcher.control.supervision.deadlines import overdue
from launcher.control.supervision.probes import Probes, is_probe
from launcher.control.supervision.sharing import Sharing
from launcher.control.supervision.stops import Stops
from launcher.control.supervision.units import STARTING, Death, Exit, Manager, Phase, Processes, Replica, Unit
from launcher.control.supervision.usage import note_usage
from launcher.planning.plan import ReplicaPlan
from launcher.protocol.events import note
from launcher.protocol.names import manager_name
from launcher.settings.config import Config

_DRAIN_DEADLINE_S = 60.0  # A replica lets go within one step, unless it is hung.

# Takes a host, and its replicas' roles and reports. Gives each role's cache manager its task, or raises `Refused`.
Sizer = Callable[[str, list[tuple[str, list[Loaded]]]], dict[str, Manage]]


class Supervisor:
    def __init__(self, config: Config, processes: Processes, router: Router, sizer: Sizer) -> None:
        self._config, self._processes, self._router, self._sizer = config, processes, router, sizer
        self.managers: dict[str, Manager] = {}
        self.replicas: dict[str, Replica] = {}
        self.has_served = False
        self.fatal: str | None = None  # why the cluster cannot go on
        self.restarts: Counter[str] = Counter()  # by replica; it outlasts them
        self.manager_restarts: Counter[str] = Counter()  # by role
        self.probes = Probes(processes)
        self.now = 0.0
        self._sharing = Sharing(self.managers, processes)
        self._stops = Stops(config, processes, router, self._sharing, self.probes, self.replicas)
        self.exits = self._stops.exits
        self._awaits_hosts = False  # for replicas that are missing
        self._attempts = itertools.count(1)
        self._unit_of: dict[str, Manager | Replica] = {}  # by process name

    @property
    def units(self) -> list[Unit]:
        return [*self.managers.values(), *self.replicas.values()]

    @property
    def all_ready(self) -> bool:
        return bool(self.replicas) and all(unit.phase is Phase.READY for unit in self.units)

    @property
    def is_changing(self) -> bool:
        """Whether a replica has yet to start, be replaced or leave."""
        return any(
            replica.wanted is None or replica.stale or replica.phase not in (Phase.READY, Phase.GIVEN_UP)
            for replica in self.replicas.values()
        )

    # What is wanted

    def set_plan(self, plans: list[ReplicaPlan], *, awaits_hosts: bool) -> None:
        self._awaits_hosts = awaits_hosts
        for replica in self.replicas.values():
            replica.wanted = None
        for plan in plans:
            name, role, node, owner = plan.name, plan.role, plan.node, manager_name(plan.role, plan.node)
            if owner not in self.managers:
                self.managers[owner] = Manager(name=owner, role=role, node=node, budget=self._new_budget())
            if name not in self.replicas:
                manager, budget = self.managers[owner], self._new_budget()
                self.replicas[name] = Replica(
                    name=name, role=role, node=node, budget=budget, manager=manager, plan=plan, wanted=plan
                )
                self._router.add(plan)
            replica = self.replicas[name]
            replica.wanted = plan
            replica.stale |= plan != replica.plan and replica.phase is not Phase.GIVEN_UP

    def replace(self, name: str) -> None:
        """Restart a replica when its turn comes, also one that was given up."""
        replica = self.replicas[name]
        for unit in (replica.manager, replica):
            if unit.phase is Phase.GIVEN_UP and not unit.alive:
                unit.phase, unit.due = Phase.DOWN, 0.0
                unit.budget.reset()
        replica.stale = replica.phase is not Phase.GIVEN_UP

    def _new_budget(self) -> RestartBudget:
        return RestartBudget(self._config.max_restarts)

    # What has happened

    def handle(self, name: str, message: Any, now: float) -> None:
        unit = self._unit_of[name]
        if unit.phase in (Phase.DOWN, Phase.GIVEN_UP):
            return
        match unit, message:
            case Replica(), Loaded():
                unit.loaded[name] = message
            case Replica(), Ready():
                unit.attached.add(name)
            case Manager(), Listening():
                if unit.phase is Phase.OPENING:
                    self._manager_listens(unit, message)
            case Replica(), Report() if unit.probe:
                self._hear_probe(unit, message, now)
            case Manager(), Filled() | Preempt() if is_probe(message.lease):
                self.probes.hear_manager(message)
            case Manager(), Pools() | NoPools():
                self._pools_answered(unit, message, now)
            case Manager(), PoolsClosed():
                self._sharing.closed(unit, message.replica)
            case Manager(), Usage() if unit.phase is Phase.STOPPING:
                return
            case Manager(), Usage():
                note_usage(unit, message, now)
                return
            case _:
                self._router.handle(unit.name, message)
                if not (isinstance(unit, Replica) and self._router.replicas[unit.name].doubted):
                    return
        self.reconcile(now)

    def _manager_listens(self, manager: Manager, listening: Listening) -> None:
        manager.phase, manager.listening = Phase.READY, listening
        note("ready", manager.name, f"{manager.name} is ready")
        self._sharing.welcome(manager)

    def _pools_answered(self, manager: Manager, answer: Pools | NoPools, now: float) -> None:
        del manager.asked_at[:1]
        if manager.phase is Phase.READY and manager.serving_since is None:
            manager.serving_since = now
        replica = self.replicas.get(answer.replica)
        if not replica or replica.phase is not Phase.OPENING or answer.attempt != replica.attempt:
            return
        if isinstance(answer, NoPools):
            self._stops.fail(replica, f"{replica.name} can have no pools: {answer.reason}", now, "failed", replica.name)
            return
        self._sharing.open(manager, answer)
        replica.phase = Phase.ATTACHING
        for name in sorted(replica.alive):
            self._processes.send(name, Attach(manager.listening.address))

    def _hear_probe(self, replica: Replica, report: Report, now: float) -> None:
        report, last = self.probes.sift(replica, report)
        self._router.handle(replica.name, report)
        if last and replica.phase in (Phase.PROBING, Phase.READY):
            self._router.replicas[replica.name].doubted = bool(last.error)
            if last.error:
                cause = f"{replica.name} failed a request of Paddock's own: {last.error}"
                self._stops.fail(replica, cause, now, "failed", replica.name)

    def on_death(self, death: Death, now: float) -> None:
        self._stops.on_death(self._unit_of[death.name], death, now)
        self.reconcile(now)

    def lose_host(self, node: str, cause: str, now: float) -> None:
        """Nothing more is heard of its processes, and none of its memory is used again: so they count as reaped."""
        lost = [unit for unit in self.units if unit.node == node]
        self.exits |= {name: Exit(cause, now) for unit in lost for name in unit.alive}
        self._router.lose({unit.name for unit in lost})
        for unit in lost:
            if isinstance(unit, Replica):
                self._remove(unit, now)
            else:
                del self.managers[unit.name]
                for by_name in (self.exits, self._unit_of):  # A host's name may never come again.
                    by_name.pop(unit.name, None)

    # Correcting

    def reconcile(self, now: float) -> None:
        """Call it after changing what is wanted, and now and then."""
        self.now = now
        if self.fatal or not self.replicas:
            return
        for unit in self.units:
            if cause := overdue(unit, self._config, now, has_served=self.has_served):
                self._stops.fail(unit, cause, now, "hung", unit.name)
            if unit.phase is Phase.STOPPING and (not unit.alive or now > unit.due):
                self._stops.stopped(unit, now)
        if self._stops.first_cause and not self.has_served:
            self.fatal = f"Start-up failed: {self._stops.first_cause}."
            return
        self._size_pools(now)
        for manager in list(self.managers.values()):
            self._correct_manager(manager, now)
        for replica in list(self.replicas.values()):
            self._correct_replica(replica, now)
        if self.all_ready:
            self.has_served, self._stops.first_cause = True, None
        elif not self._awaits_hosts and all(replica.phase is Phase.GIVEN_UP for replica in self.replicas.values()):
            self.fatal = f"No replica is left to serve. The first cause: {self._stops.first_cause}."

    def _size_pools(self, now: float) -> None:
        """A host's new cache managers get their tasks together, once all their replicas have loaded."""
        waiting = defaultdict(list)
        for replica in self.replicas.values():
            if not replica.manager.task and replica.manager.phase is Phase.LOADING and replica.phase in STARTING:
                waiting[replica.node].append(replica)
        for node, replicas in waiting.items():
            if any(len(replica.loaded) < len(replica.plan.devices) for replica in replicas):
                continue
            managers = dict.fromkeys(replica.manager for replica in replicas)
            try:
                tasks = self._sizer(node, [(r.role, [r.loaded[name] for name in r.workers]) for r in replicas])
            except Refused as error:
                if not self.has_served:
                    raise
                for manager in managers:
                    self._stops.fail(manager, f"{manager.name} can have no pools. {error}", now, "failed", manager.name)
            else:
                for manager in managers:
                    manager.task = tasks[manager.role]

    def _correct_manager(self, manager: Manager, now: float) -> None:
        if not manager.task and all(replica.manager is not manager for replica in self.replicas.values()):
            # Its replicas left before they had loaded, so it would wait for a task for ever.
            if not manager.alive:
                del self.managers[manager.name]
            elif manager.phase is not Phase.STOPPING:
                self._stops.stop(manager, now, "it had no replica")
        elif manager.phase is Phase.DOWN and now >= manager.due:
            self._begin(manager, [manager.name], now)
            self._processes.start_manager(manager.name, manager.node)
        if manager.phase is Phase.LOADING and manager.task:
            manager.phase = Phase.OPENING
            self._processes.send(manager.name, manager.task)

    def _correct_replica(self, replica: Replica, now: float) -> None:
        manager, view = replica.manager, self._router.replicas[replica.name]
        ranks = len(replica.plan.devices)
        if replica.phase is Phase.READY and (replica.wanted is None or (replica.stale and self._may_replace())):
            replica.phase, replica.due = Phase.DRAINING, now + _DRAIN_DEADLINE_S
            aim = "restart" if replica.wanted else "leave"
            note("draining", replica.name, f"{replica.name} is to {aim}, and moves its requests away")
            self._router.set_ready(replica.name, False)
        if replica.phase is Phase.DRAINING and (not view.running or now > replica.due):
            self._stops.stop(replica, now, "was asked")
        if replica.phase in (Phase.DOWN, Phase.GIVEN_UP) and replica.wanted is None:
            self._retire(replica, now)
        elif replica.phase is Phase.DOWN and manager.phase is Phase.GIVEN_UP:
            replica.phase, replica.stale, replica.failure = Phase.GIVEN_UP, False, manager.failure
        elif replica.phase is Phase.DOWN and replica.wanted and now >= replica.due and self._has_devices(replica, now):
            replica.plan, replica.stale = replica.wanted, False
            replica.loaded, replica.attached, replica.suspect = {}, set(), 0
            self._begin(replica, replica.workers, now)
            self._processes.start_replica(replica.plan)
        elif replica.phase is Phase.LOADING and len(replica.loaded) == ranks and manager.phase is Phase.READY:
            replica.phase, replica.attempt = Phase.OPENING, next(self._attempts)
            manager.asked_at.append(now)
            self._processes.send(manager.name, OpenPools(replica.name, replica.plan.devices, replica.attempt))
        elif replica.phase is Phase.ATTACHING and len(replica.attached) == ranks:
            replica.phase = Phase.PROBING
        if replica.phase in (Phase.PROBING, Phase.READY) and view.doubted and not replica.probe:
            self.probes.begin(replica)
        if replica.phase is Phase.PROBING and not view.doubted:
            replica.phase, replica.serving_since = Phase.READY, now
            note("ready", replica.name, f"{replica.name} is ready")
            self._router.set_ready(replica.name, True)

    def _retire(self, replica: Replica, now: float) -> None:
        """Its pool is the source of requests that are moving, but they may in turn wait for its successor."""
        leases = self._router.replicas[replica.name].leases
        wanted = (other.wanted for other in self.replicas.values() if other.wanted and other.node == replica.node)
        is_late = now > replica.due + _DRAIN_DEADLINE_S
        if leases and is_late and any(plan.places & replica.plan.places for plan in wanted):
            self._router.vacate(replica.name)
        if not leases and not replica.alive:
            self._remove(replica, now)
            note("left", replica.name, f"{replica.name} has left")

    def _may_replace(self) -> bool:
        """One replica at a time."""
        return all(replica.phase in (Phase.READY, Phase.GIVEN_UP) for replica in self.replicas.values())

    def _has_devices(self, replica: Replica, now: float) -> bool:
        """A place is busy from another replica's first start there until its pools are closed."""
        busy = self._sharing.closing_places(replica.node, now)
        for other in self.replicas.values():
            if other is not replica and other.node == replica.node and other.starts:
                busy |= other.plan.places
        return replica.wanted is not None and busy.isdisjoint(replica.wanted.places)

    def _begin(self, unit: Manager | Replica, names: list[str], now: float) -> None:
        unit.phase, unit.due, unit.failure = Phase.LOADING, now + self._config.startup_timeout, None
        unit.alive = set(names)
        if isinstance(unit, Replica):
            self.restarts[unit.name] += unit.starts > 0
        else:
            self.manager_restarts[unit.role] += unit.starts > 0
        unit.starts += 1
        note("started", unit.name, f"{unit.name} is {'starting' if unit.starts == 1 else 'restarting'}")
        self._unit_of |= dict.fromkeys(names, unit)

    def _remove(self, replica: Replica, now: float) -> None:
        self.probes.forget(replica)
        self._sharing.close(replica, now)
        del self.replicas[replica.name]
        self._router.remove(replica.name)
