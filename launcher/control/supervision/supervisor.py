"""Compares the workers and cache managers that are wanted with those that run, and corrects."""

from ipc.leases import Filled, KeyChanges, Preempt, Released, Report
from ipc.messages import Listening, Loaded, NoPools, Pools, PoolsClosed, Ready, Usage
from ipc.pictures import WantPixels
from launcher.control.budget import RestartBudget
from launcher.control.effects import Effects
from launcher.control.pool_tasks import PoolTasks
from launcher.control.routing.orphans import Orphans
from launcher.control.routing.router import Router
from launcher.control.state import State
from launcher.control.supervision.deadlines import overdue
from launcher.control.supervision.probes import Probes, is_probe
from launcher.control.supervision.sharing import Sharing
from launcher.control.supervision.start_up import StartUp
from launcher.control.supervision.stops import Stops
from launcher.control.supervision.usage import note_usage
from launcher.control.units import AT_REST, STARTING, Exit, Manager, Phase, Replica
from launcher.planning.plan import ReplicaPlan
from launcher.protocol.names import manager_name

_DRAIN_DEADLINE_S = 60.0  # A replica lets go within one step, unless it is hung.


class Supervisor:
    def __init__(self, state: State, effects: Effects, router: Router, orphans: Orphans, pool_tasks: PoolTasks) -> None:
        self._state, self._effects, self._router, self._orphans = state, effects, router, orphans
        self._probes, self._sharing = Probes(state, effects), Sharing(state, effects)
        self.stops = Stops(state, effects, router, self._sharing, self._probes)
        self._start_up = StartUp(state, effects, router, orphans, self._sharing, self.stops, pool_tasks)

    # What is wanted

    def set_plan(self, plans: list[ReplicaPlan]) -> None:
        replicas, model = self._state.replicas, self._state.next_model
        for replica in replicas.values():
            replica.wanted = None
        for plan in plans:
            if plan.name not in replicas:
                replicas[plan.name] = Replica(
                    name=plan.name,
                    role=plan.role,
                    node=plan.node,
                    budget=self._new_budget(),
                    model=model,
                    manager=self._manager_for(plan, model),
                    plan=plan,
                    wanted=plan,
                    wanted_model=model,
                )
            replica = replicas[plan.name]
            replica.wanted = plan
            if plan != replica.plan and replica.phase is not Phase.GIVEN_UP:
                replica.stale = True

    def change_model(self, replica: Replica, model: int) -> None:
        """Have the replica start again on the same devices, under that model's cache manager."""
        replica.wanted_model = model
        differs = model != replica.model or replica.wanted != replica.plan
        replica.stale = differs and replica.phase is not Phase.GIVEN_UP
        if replica.phase in STARTING and replica.model != model:
            self.stops.stop(replica, "its model is not wanted")

    def replace(self, replica: Replica) -> None:
        """Restart a replica when its turn comes, also one that was given up."""
        for unit in (replica.manager, replica):
            if unit.phase is Phase.GIVEN_UP and not unit.alive:
                unit.phase, unit.due = Phase.DOWN, 0.0
                unit.budget.reset()
        replica.stale = replica.phase is not Phase.GIVEN_UP

    def _manager_for(self, plan: ReplicaPlan, model: int) -> Manager:
        name = manager_name(plan.role, plan.node, self._state.models[model].spec.serial)
        manager = Manager(name=name, role=plan.role, node=plan.node, budget=self._new_budget(), model=model)
        return self._state.managers.setdefault(name, manager)

    def _new_budget(self) -> RestartBudget:
        return RestartBudget(self._state.config.max_restarts)

    # What has happened. These two return whether `reconcile` has anything new to go by.

    def hear_worker(self, replica: Replica, name: str, message: object) -> bool:
        if replica.phase in AT_REST:
            return False
        match message:
            case Report() if replica.is_surveyed:
                was_probed = bool(replica.probe)
                self._hear_report(replica, message)
                return was_probed or replica.doubted or replica.phase is Phase.DRAINING
            case WantPixels():
                self._router.ask_for_pixels(replica, message)
                return False
            case Loaded():
                replica.loaded[name] = message
            case Ready():
                replica.attached.add(name)
            case Released():
                self._start_up.hear_release(replica, message)
        return True

    def hear_manager(self, manager: Manager, message: object) -> bool:
        if manager.phase in AT_REST:
            return False
        match message:
            case Usage():
                if manager.phase is not Phase.STOPPING:
                    note_usage(self._state, self._effects, manager, message)
            case Listening():
                self._start_up.hear_listening(manager, message)
                return True
            case _ if not manager.is_surveyed:
                pass
            case Filled() | Preempt() if is_probe(message.lease):
                self._probes.hear_manager(message)
            case Preempt() if message.lease not in self._state.leases:
                self._orphans.note_preemption(message.lease)
                return True
            case KeyChanges():
                replica = self._state.replicas.get(message.replica)
                if replica and replica.manager is manager:  # An update may have moved it to another manager since.
                    self._router.hear_manager(message)
            case Filled() | Preempt():
                self._router.hear_manager(message)
            case Pools() | NoPools():
                self._start_up.hear_pools(manager, message)
                return True
            case PoolsClosed():
                self._sharing.closed(manager, message.replica)
                return True
        return False

    def _hear_report(self, replica: Replica, report: Report) -> None:
        report, last = self._probes.sift(replica, report) if replica.probe else (report, None)
        self._router.hear_report(replica, report)
        if last and replica.phase in (Phase.PROBING, Phase.READY):
            replica.doubted = bool(last.error)
            if last.error:
                cause = f"{replica.name} failed a request of Paddock's own: {last.error}"
                self.stops.fail(replica, cause, "failed", replica.name)

    def lose_host(self, node: str, cause: str) -> None:
        """Nothing more is heard of its processes, and none of its memory is used again: so they count as reaped."""
        state = self._state
        managers = [manager for manager in state.managers.values() if manager.node == node]
        self._router.lose(managers)
        for manager in managers:
            del state.managers[manager.name]
            state.exits.pop(manager.name, None)  # A host's name may never come again.
        for replica in [each for each in state.replicas.values() if each.node == node]:
            state.exits |= dict.fromkeys(replica.alive, Exit(cause, state.now))
            self._remove(replica)

    # Correcting

    def reconcile(self) -> None:
        """Take each unit one step towards what is wanted. Raises `Refused` if the first pools do not fit."""
        state = self._state
        if state.fatal or not state.replicas:
            return
        for unit in state.units:
            if cause := overdue(unit, state.config, state.now, has_served=state.has_served):
                self.stops.fail(unit, cause, "hung", unit.name)
            if unit.phase is Phase.STOPPING and (not unit.alive or state.now > unit.due):
                self.stops.stopped(unit)
        if state.first_cause and not state.has_served:
            state.fatal = f"Start-up failed: {state.first_cause}."
            return
        self._start_up.size_pools()
        in_use = {replica.manager for replica in state.replicas.values()}
        for manager in list(state.managers.values()):
            self._correct_manager(manager, has_replicas=manager in in_use)
        for replica in list(state.replicas.values()):
            self._correct_replica(replica)
        may_recover = state.missing or state.is_updating
        if state.all_ready:
            state.has_served, state.first_cause = True, None
        elif all(replica.phase is Phase.GIVEN_UP for replica in state.replicas.values()) and not may_recover:
            state.fatal = f"No replica is left to serve. The first cause: {state.first_cause}."

    def _correct_manager(self, manager: Manager, *, has_replicas: bool) -> None:
        state = self._state
        if not has_replicas:
            if not manager.alive:
                del state.managers[manager.name]
                state.exits.pop(manager.name, None)
            elif manager.phase not in (Phase.STOPPING, Phase.GIVEN_UP):
                self.stops.stop(manager, "it had no replica")
        elif manager.phase is Phase.DOWN and state.now >= manager.due:
            self._start_up.start_manager(manager)
        self._start_up.lead_manager(manager)

    def _correct_replica(self, replica: Replica) -> None:
        now, manager = self._state.now, replica.manager
        if replica.phase is Phase.READY and (replica.wanted is None or (replica.stale and self._may_replace())):
            replica.phase, replica.due = Phase.DRAINING, now + _DRAIN_DEADLINE_S
            aim = "restart" if replica.wanted else "leave"
            self._effects.note("draining", replica.name, f"{replica.name} is to {aim}, and moves its requests away")
            self._router.set_ready(replica, False)
        if replica.phase is Phase.DRAINING and (not replica.running or now > replica.due):
            self.stops.stop(replica, "was asked")
        if replica.phase in AT_REST and (replica.wanted is None or replica.wanted_model != replica.model):
            self._retire(replica)
        elif replica.phase is Phase.DOWN and manager.phase is Phase.GIVEN_UP:
            replica.phase, replica.stale, replica.failure = Phase.GIVEN_UP, False, manager.failure
        elif replica.phase is Phase.DOWN and replica.wanted and now >= replica.due and self._may_start(replica):
            self._start_up.start_replica(replica, replica.wanted)
        else:
            self._start_up.lead_replica(replica)
        if replica.phase in (Phase.PROBING, Phase.READY) and replica.doubted and not replica.probe:
            self._probes.begin(replica)

    def _retire(self, replica: Replica) -> None:
        """Remove a stopped replica, or hand it to its new model, once no job needs its pool as a source."""
        if replica.leases and self._is_in_the_way(replica):
            self._router.vacate(replica)
        if replica.leases or replica.orphans or replica.alive or replica.manager.owes_survey:
            return
        if replica.wanted:
            self._hand_over(replica)
        else:
            self._remove(replica)
            self._effects.note("left", replica.name, f"{replica.name} has left")

    def _is_in_the_way(self, replica: Replica) -> bool:
        """Whether the jobs in a stopped replica's pool must give up their KV.

        They may be waiting for a replica that needs the same devices, or for an update's next step, which in turn waits
        for this replica to go. They get some time first, unless an update has left their model no other replica.
        """
        state = self._state
        is_late = state.now > replica.due + _DRAIN_DEADLINE_S
        if state.is_updating:
            stayers = (each for each in state.replicas.values() if each.wanted and each.model == each.wanted_model)
            return is_late or all(each.model != replica.model for each in stayers)
        return is_late and any(plan.node == replica.node and plan.places & replica.plan.places for plan in state.plans)

    def _hand_over(self, replica: Replica) -> None:
        """Move a stopped replica to its new model. It takes no request until it has passed a probe."""
        self._sharing.close(replica)
        self._router.remove(replica)
        replica.model, replica.manager = replica.wanted_model, self._manager_for(replica.plan, replica.wanted_model)
        replica.phase, replica.due, replica.doubted = Phase.DOWN, 0.0, True
        replica.budget.reset()
        self._effects.note("replaced", replica.name, f"{replica.name} changes its model")

    def _may_start(self, replica: Replica) -> bool:
        return replica.model in self._state.hosts[replica.node].models and self._has_devices(replica)

    def _may_replace(self) -> bool:
        """One replica at a time."""
        return all(replica.phase in (Phase.READY, Phase.GIVEN_UP) for replica in self._state.replicas.values())

    def _has_devices(self, replica: Replica) -> bool:
        """Whether its places are free. A replica keeps a place from its first start until its pools are closed."""
        busy = self._sharing.closing_places(replica.node)
        for other in self._state.replicas.values():
            if other is not replica and other.node == replica.node and other.starts:
                busy |= other.plan.places
        return replica.wanted is not None and busy.isdisjoint(replica.wanted.places)

    def _remove(self, replica: Replica) -> None:
        self._sharing.close(replica)
        del self._state.replicas[replica.name]
        self._router.remove(replica)
