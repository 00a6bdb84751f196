"""All the cluster's decisions, as `handle(events) -> effects`. It has no socket, process or clock.

The first controller and a replacement start the same way:
1. It reads the record, if there is one, and asks every host for a census of its processes (`adoption`).
2. It leads each replica and cache manager through start-up, in which they report their leases (`start_up`).
3. Each front end submits its open jobs again (`intake`), and each job takes over its old lease (`orphans`).
"""

from collections import Counter
from collections.abc import Iterable

from ipc.errors import Refused
from launcher.control import record, view
from launcher.control.autoscale.autoscaler import Autoscaler
from launcher.control.capacity import Capacity
from launcher.control.changes import Changes
from launcher.control.effects import Effect, Effects
from launcher.control.memory_check import MemoryCheck
from launcher.control.pool_tasks import PoolTasks
from launcher.control.rollout import Rollout
from launcher.control.routing.intake import Intake
from launcher.control.routing.orphans import Orphans
from launcher.control.routing.placement import Placement, Suspects
from launcher.control.routing.router import Router
from launcher.control.state import HostState, ModelState, State
from launcher.control.supervision.adoption import Adoption
from launcher.control.supervision.supervisor import Supervisor
from launcher.control.units import Phase, Replica
from launcher.planning.plan import OWN_NODE, count_workers
from launcher.protocol.control import (
    Census,
    ChangeRequest,
    Death,
    FreeMemory,
    FrontEndGone,
    Govern,
    Health,
    HostJoined,
    HostLeaving,
    HostLost,
    Record,
    Tick,
)
from launcher.protocol.events import Counts, Figures, Poll, Stage
from launcher.protocol.front_ends import AWAITS_HOST, STARTING
from launcher.protocol.mail import Address
from launcher.protocol.models import BeginUpdate, ModelFetched
from launcher.protocol.names import FIRST_LAUNCHER, LAUNCHER, is_front_end
from launcher.settings.config import roles
from launcher.settings.rules import Resolved


class Controller:
    def __init__(self, task: Govern, config: Resolved, suspects: Suspects) -> None:
        counts = {role: count for role, (count, _) in roles(config).items()}
        models = {task.model.number: ModelState.of(task.model, config)}
        state = State(config=config, epoch=task.epoch, now=task.now, counts=counts, models=models)
        self.state, self._effects = state, Effects()
        effects = self._effects
        self._placement = Placement(state, effects, suspects)
        self._orphans = Orphans(state, effects, self._placement.leases)
        self._intake = Intake(state, effects, self._placement, self._orphans)
        self._memory = MemoryCheck(state)
        router = Router(state, effects, self._placement)
        self._supervisor = Supervisor(state, effects, router, self._orphans, PoolTasks(state, effects))
        self._adoption = Adoption(state, effects, self._supervisor.stops, task.suspect)
        self._capacity = Capacity(state, effects, self._supervisor)
        self._changes = Changes(state, effects, self._supervisor, self._capacity, self._memory)
        self._rollout = Rollout(state, effects, self._supervisor, self._placement)
        self._autoscaler = Autoscaler(state, effects, self._capacity, self._memory)
        self._record, self._hosts_awaited = task.record, task.hosts_awaited
        self._health: Health | None = None
        self._has_news = self._has_ticked = self._has_lost_hosts = False
        self._take_over(task)

    def handle(self, events: Iterable[tuple[Address, object]]) -> list[Effect]:
        """One turn: take in what has happened, correct what runs, place what waits, and return the messages to send."""
        for sender, message in events:
            self._hear(sender, message)
        if self._has_news or self._has_ticked:
            self._reconcile()
        self._intake.unpark()
        self._placement.share_out()
        return self._effects.take()

    def _take_over(self, task: Govern) -> None:
        """Restore the record, if there is one. A host whose launcher is not the one in the record counts as lost."""
        saved = record.restore(self.state, task.record.data) if task.record else {}
        launchers = {host.node: host.launcher for host in task.hosts}
        first_hosts_replicas = Counter(plan.role for plan in self.state.plans if plan.node == OWN_NODE)
        for node in [node for node, host in saved.items() if launchers.get(node) != host.launcher]:
            del saved[node]
            self._lose_host(node, "was lost with its host")
        for offer in task.hosts:
            host = self._add_host(offer)
            if offer.node in saved:
                host.is_member, host.is_leaving = saved[offer.node].is_member, saved[offer.node].is_leaving
            elif offer.node == OWN_NODE:
                host.predecessors_replicas = first_hosts_replicas

    # Events

    def _hear(self, sender: Address, message: object) -> None:
        host = self.state.hosts.get(sender.node)
        if sender.name == FIRST_LAUNCHER:
            self._hear_first_launcher(message)
        elif not host:
            pass
        elif unit := self.state.unit_of(sender.name):
            if not host.is_surveyed or unit.node != sender.node:
                return
            if isinstance(unit, Replica):
                self._has_news |= self._supervisor.hear_worker(unit, sender.name, message)
            else:
                self._has_news |= self._supervisor.hear_manager(unit, message)
        elif sender.name == LAUNCHER:
            self._hear_launcher(sender.node, host, message)
        elif is_front_end(sender.name):
            self._hear_front_end(sender, message)

    def _hear_first_launcher(self, message: object) -> None:
        state = self.state
        match message:
            case Tick():
                state.now, self._has_ticked = message.now, True
                state.queue.has_changed = True  # Tenants have been served more tokens, so a slot may now be owed.
                self._adoption.ask_again()
            case Poll():
                described = view.describe(state) | self._autoscaler.describe() if state.is_assembled else {}
                self._effects.report(Figures(message.number, self._take_counts(), described))
            case HostJoined() if host := state.hosts.get(message.node):  # The first host has learnt its address.
                host.offer = message
            case HostJoined():
                self._add_host(message)
            case HostLeaving() if host := state.hosts.get(message.node):
                host.is_leaving = self._has_news = True
            case BeginUpdate():
                self._rollout.begin(message.model)
                self._has_news = True
            case HostLost():
                self._lose_host(message.node, message.cause)

    def _hear_launcher(self, node: str, host: HostState, message: object) -> None:
        match message:
            case Census():
                self._has_news |= self._adoption.hear(node, host, message)
            case FreeMemory():
                host.memory = message
            case ModelFetched() if host.is_surveyed:
                self._rollout.hear(node, message)
                self._has_news = True
            case FrontEndGone():
                self._intake.lose(Address(node, message.name))
            case Death() if host.is_surveyed and (unit := self.state.unit_of(message.name)) and unit.node == node:
                self._supervisor.stops.on_death(unit, message)
                self._has_news = True

    def _hear_front_end(self, front_end: Address, message: object) -> None:
        if not isinstance(message, ChangeRequest):
            self._intake.hear(front_end, message)
        elif front_end in self.state.front_ends:
            self._changes.hear(front_end, message)
            self._has_news = True

    def _add_host(self, offer: HostJoined) -> HostState:
        self.state.hosts[offer.node] = HostState(offer)
        self._adoption.ask(offer.node)
        return self.state.hosts[offer.node]

    def _lose_host(self, node: str, cause: str) -> None:
        state = self.state
        for front_end in [each for each in (*state.front_ends, *state.awaited) if each.node == node]:
            self._intake.lose(front_end)
        self._capacity.lose(node, cause)
        self._has_news = self._has_lost_hosts = True

    # Corrections

    def _reconcile(self) -> None:
        """Bring what runs closer to what is wanted. It follows each tick, and any news of a process or a host."""
        state = self.state
        had_news, effects_before = self._has_news, self._effects.count
        self._has_news = self._has_ticked = False
        self._intake.check_deadline()
        if not state.is_assembled and all(host.is_surveyed for host in state.hosts.values()):
            state.is_assembled, state.assembled_at = True, state.now
        if not state.is_assembled:
            return
        try:
            self._plan()
            self._supervisor.reconcile()
        except Refused as error:
            state.fatal, state.is_refusal = str(error), True
        self._changes.finish()
        # Most ticks change nothing, and a large record is slow to encode.
        if had_news or state.is_updating or self._effects.count > effects_before:
            self._save()
        self._orphans.check_recovery()
        self._intake.unpark()
        self._orphans.end_unclaimed()
        self._report_health()

    def _plan(self) -> None:
        """Decide which replicas are wanted, given the hosts, the operators' changes, an update and the load."""
        state = self.state
        if not (state.has_started or state.fatal):
            self._let_join(list(state.hosts)[: self._hosts_awaited])
            cores = sum(host.inventory.threads for host in state.members.values() if host.inventory.devices)
            self._effects.report(Stage("load", f"{count_workers(state.config)} worker(s) on {cores} core(s)"))
            self._capacity.scale({})
        self._let_join(state.hosts)
        if self._has_lost_hosts:
            self._has_lost_hosts = False
            self._capacity.fill_idle_hosts()
        self._memory.note_replicas()
        self._capacity.retire_hosts()
        self._changes.begin()
        self._rollout.advance()
        self._has_news |= self._autoscaler.decide()

    def _let_join(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            host = self.state.hosts[node]
            if host.is_surveyed and not (host.is_member or host.is_leaving or host.has_left):
                self._capacity.join(node)

    # Reports

    def _save(self) -> None:
        """The record leaves before the orders that follow from it, so no host runs what the record does not name."""
        state, data = self.state, record.save(self.state)
        if not self._record or data != self._record.data:
            version = self._record.version + 1 if self._record else 1
            nodes = [node for node, host in state.hosts.items() if host.is_member or host.is_leaving]
            self._record = Record(version, state.now, nodes, sum(len(plan.devices) for plan in state.plans), data)
            self._effects.report(self._record)
            self._effects.report(Figures(0, self._take_counts()))

    def _take_counts(self) -> Counts:
        counts: Counts = {}
        for (subject, label), tally in self.state.tallies.items():
            counts.setdefault(subject, {})[label] = dict(tally)
        self.state.tallies = {}
        self._autoscaler.take_in(counts)
        return counts

    def _report_health(self) -> None:
        state = self.state
        health = Health(
            has_served=state.has_served,
            is_recovering=state.is_recovering,
            unready=self._why_unready(),
            model=state.models[state.serving].spec,
            max_model_len=state.models[state.serving].sizing.max_model_len,
            update=self._rollout.describe(),
            fatal=state.fatal,
            is_refusal=state.is_refusal,
        )
        if health != self._health:
            self._health = health
            self._effects.report(health)

    def _why_unready(self) -> str | None:
        """Why no new request can be served, or None if one can."""
        state, leaving = self.state, self.state.leaving
        if state.fatal:
            return state.fatal
        if not state.has_served:
            return STARTING
        can_serve = state.is_updating or any(
            each.phase is not Phase.GIVEN_UP and each.node not in leaving for each in state.replicas.values()
        )
        return None if can_serve else AWAITS_HOST
