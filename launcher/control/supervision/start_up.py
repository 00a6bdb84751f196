"""Leads a unit from its start until it serves.

    cache manager:  LOADING --Manage, Survey--> OPENING --Listening--> READY
    replica:        LOADING --OpenPools--> OPENING --Attach--> ATTACHING --Survey--> SURVEYING --> PROBING --> READY

Every step can be repeated without harm. So a new controller leads the units that it adopts through the same steps,
and a unit that was serving already answers each of them at once.
"""

from collections import defaultdict
from dataclasses import replace

from ipc.errors import Refused
from ipc.leases import Released, Survey
from ipc.messages import Attach, Listening, NoPools, OpenPools, Pools
from launcher.control.effects import Effects
from launcher.control.pool_tasks import PoolTasks
from launcher.control.routing.orphans import Orphans
from launcher.control.routing.router import Router
from launcher.control.state import State
from launcher.control.supervision.sharing import Sharing
from launcher.control.supervision.stops import Stops
from launcher.control.units import STARTING, Manager, Phase, Replica
from launcher.planning.plan import ReplicaPlan
from launcher.protocol.control import StartManager, StartReplica
from launcher.protocol.mail import Address


class StartUp:
    def __init__(
        self,
        state: State,
        effects: Effects,
        router: Router,
        orphans: Orphans,
        sharing: Sharing,
        stops: Stops,
        pool_tasks: PoolTasks,
    ) -> None:
        self._state, self._effects, self._router, self._orphans = state, effects, router, orphans
        self._sharing, self._stops, self._pool_tasks = sharing, stops, pool_tasks

    def start_manager(self, manager: Manager) -> None:
        self._begin(manager, "manager", manager.role)
        self._effects.tell_host(manager.node, StartManager(manager.name, manager.start))

    def start_replica(self, replica: Replica, plan: ReplicaPlan) -> None:
        replica.plan, replica.stale = plan, False
        replica.loaded, replica.attached, replica.suspect = {}, set(), 0
        self._begin(replica, "replica", replica.name)
        self._effects.tell_host(replica.node, StartReplica(plan, replica.start, replica.model))

    def size_pools(self) -> None:
        """A host's new cache managers get their tasks together, once all their replicas have loaded."""
        waiting = defaultdict(list)
        for replica in self._state.replicas.values():
            if not replica.manager.task and replica.manager.phase is Phase.LOADING and replica.phase in STARTING:
                waiting[replica.node, replica.model].append(replica)
        for (node, model), replicas in waiting.items():
            if any(len(replica.loaded) < len(replica.plan.devices) for replica in replicas):
                continue
            managers = dict.fromkeys(replica.manager for replica in replicas)
            reports = [(each.role, [each.loaded[name] for name in each.processes]) for each in replicas]
            try:
                tasks = self._pool_tasks.make(self._state.models[model], node, reports)
            except Refused as error:
                if not self._state.has_served:
                    raise
                for manager in managers:
                    self._stops.fail(manager, f"{manager.name} can have no pools. {error}", "failed", manager.name)
            else:
                for manager in managers:
                    manager.task = tasks[manager.role]

    def lead_manager(self, manager: Manager) -> None:
        if manager.phase is Phase.LOADING and manager.task:
            manager.phase = Phase.OPENING
            self._effects.send(manager.address, self._pool_tasks.with_secrets(manager.task, manager))
            self._effects.send(manager.address, Survey(self._state.epoch))

    def lead_replica(self, replica: Replica) -> None:
        manager, ranks = replica.manager, len(replica.plan.devices)
        if replica.phase is Phase.LOADING and len(replica.loaded) == ranks and manager.phase is Phase.READY:
            replica.phase = Phase.OPENING
            manager.asked_at.append(self._state.now)
            self._effects.send(manager.address, OpenPools(replica.name, replica.plan.devices, replica.start))
        elif replica.phase is Phase.ATTACHING and len(replica.attached) == ranks:
            replica.phase = Phase.SURVEYING
            self._effects.send(replica.leader, Survey(self._state.epoch))
        elif replica.phase is Phase.PROBING and not replica.doubted:
            replica.phase = Phase.READY
            if replica.serving_since is None:
                replica.serving_since, model = self._state.now, self._state.models[replica.model]
                model.sizing = replace(model.sizing, is_final=self._state.has_served)
                self._effects.note("ready", replica.name, f"{replica.name} is ready")
            self._router.set_ready(replica, True)

    def hear_listening(self, manager: Manager, listening: Listening) -> None:
        if manager.phase is not Phase.OPENING or listening.epoch != self._state.epoch:
            return
        if not manager.is_listening:
            self._effects.note("ready", manager.name, f"{manager.name} is ready")
        manager.phase, manager.listening = Phase.READY, replace(listening, leases=[])
        manager.is_listening = manager.is_surveyed = True
        started = (each for each in self._state.replicas.values() if each.manager is manager and each.starts)
        manager.kept_pools = {each.name for each in started}.intersection(listening.replicas)
        self._orphans.take_in(manager, listening.leases)
        self._sharing.welcome(manager)

    def hear_pools(self, manager: Manager, answer: Pools | NoPools) -> None:
        del manager.asked_at[:1]
        if manager.phase is Phase.READY and manager.serving_since is None:
            manager.serving_since = self._state.now
        replica = self._state.replicas.get(answer.replica)
        if not replica or replica.phase is not Phase.OPENING or answer.attempt != replica.start:
            return
        if isinstance(answer, NoPools):
            self._stops.fail(replica, f"{replica.name} can have no pools: {answer.reason}", "failed", replica.name)
            return
        self._sharing.open(manager, answer)
        replica.phase = Phase.ATTACHING
        for name in sorted(replica.alive - replica.attached):
            self._effects.send(Address(replica.node, name), Attach(manager.listening.address))

    def hear_release(self, replica: Replica, released: Released) -> None:
        if replica.phase is Phase.SURVEYING and released.epoch == self._state.epoch:
            replica.phase, replica.is_surveyed = Phase.PROBING, True
            self._orphans.note_release(replica, released)

    def _begin(self, unit: Manager | Replica, subject: str, label: str) -> None:
        state = self._state
        unit.phase, unit.due, unit.failure = Phase.LOADING, state.now + state.config.startup_timeout, None
        unit.alive, unit.start, unit.is_surveyed = set(unit.processes), state.new_id(), False
        state.tally(subject, label)["restarts"] += 1 if unit.starts else 0
        unit.starts += 1
        self._effects.note("started", unit.name, f"{unit.name} is {'starting' if unit.starts == 1 else 'restarting'}")
