"""The record: that part of the controller's state which no host and no front end could tell a new controller.

It holds what is wanted, and what has been ordered and spent. How far a running unit has come is left out, as the next
controller leads each unit through its start-up again. It is sent only between processes of one version.
"""

from dataclasses import replace

from ipc.codec import decode, encode, message
from ipc.messages import Manage
from launcher.control.autoscale.memory import Learnt
from launcher.control.budget import RestartBudget
from launcher.control.state import Change, ModelState, Sizing, State, Update
from launcher.control.units import AT_REST, Closing, Exit, Manager, Phase, Replica, Unit
from launcher.planning.plan import ReplicaPlan
from launcher.protocol.models import ModelSpec


@message
class SavedUnit:
    name: str
    role: str
    node: str
    model: int
    phase: str
    due: float
    start: int
    starts: int
    serving_since: float | None
    failure: str | None
    recent_failures: list[float]
    failures_in_a_row: list[float]


@message
class SavedManager:
    unit: SavedUnit
    task: Manage | None
    is_listening: bool
    closing: list[Closing]


@message
class SavedReplica:
    unit: SavedUnit
    manager: str
    plan: ReplicaPlan
    wanted: ReplicaPlan | None
    wanted_model: int
    stale: bool
    doubted: bool


@message
class SavedHost:
    launcher: str
    is_member: bool
    is_leaving: bool


@message
class SavedModel:
    spec: ModelSpec
    sizing: Sizing


@message
class Saved:
    counts: dict[str, int]
    changes: list[Change]
    models: list[SavedModel]
    serving: int
    update: Update | None
    drained: dict[str, str]
    learnt: Learnt
    hosts: dict[str, SavedHost]
    managers: list[SavedManager]
    replicas: list[SavedReplica]
    exits: dict[str, Exit]
    has_started: bool
    has_served: bool
    first_cause: str | None


def save(state: State) -> bytes:
    hosts = {node: host for node, host in state.hosts.items() if host.is_member or host.is_leaving}
    saved = Saved(
        counts=state.counts,
        changes=list(state.changes.values()),
        models=[SavedModel(model.spec, model.sizing) for model in state.models.values()],
        serving=state.serving,
        update=state.update,
        drained=state.drained,
        learnt=state.learnt,
        hosts={node: SavedHost(host.offer.launcher, host.is_member, host.is_leaving) for node, host in hosts.items()},
        managers=[
            SavedManager(_save_unit(each), each.task, each.is_listening, each.closing)
            for each in state.managers.values()
        ],
        replicas=[
            SavedReplica(
                _save_unit(each), each.manager.name, each.plan, each.wanted, each.wanted_model, each.stale, each.doubted
            )
            for each in state.replicas.values()
        ],
        exits=state.exits,
        has_started=state.has_started,
        has_served=state.has_served,
        first_cause=state.first_cause,
    )
    return encode(saved)


def restore(state: State, data: bytes) -> dict[str, SavedHost]:
    """Load a record into the state, and return the hosts that it names. Their censuses tell what is alive."""
    saved: Saved = decode(data)
    state.counts, state.drained, state.exits = saved.counts, saved.drained, saved.exits
    state.models = {
        each.spec.number: replace(ModelState.of(each.spec, state.config), sizing=each.sizing) for each in saved.models
    }
    state.serving, state.update = saved.serving, saved.update
    state.changes = {change.id: change for change in saved.changes}
    state.has_started, state.has_served, state.first_cause = saved.has_started, saved.has_served, saved.first_cause
    state.learnt = saved.learnt
    for manager in saved.managers:
        state.managers[manager.unit.name] = Manager(
            **vars(_restore_unit(state, manager.unit)),
            task=manager.task,
            is_listening=manager.is_listening,
            closing=manager.closing,
        )
    for replica in saved.replicas:
        state.replicas[replica.unit.name] = Replica(
            **vars(_restore_unit(state, replica.unit)),
            manager=state.managers[replica.manager],
            plan=replica.plan,
            wanted=replica.wanted,
            wanted_model=replica.wanted_model,
            stale=replica.stale,
            doubted=replica.doubted,
            has_computed=replica.unit.serving_since is not None,
        )
    return saved.hosts


def _save_unit(unit: Unit) -> SavedUnit:
    runs = unit.phase not in (*AT_REST, Phase.STOPPING)
    return SavedUnit(
        name=unit.name,
        role=unit.role,
        node=unit.node,
        model=unit.model,
        phase=(Phase.LOADING if runs else unit.phase).name,
        due=0.0 if runs else unit.due,
        start=unit.start,
        starts=unit.starts,
        serving_since=unit.serving_since,
        failure=unit.failure,
        recent_failures=unit.budget.recent,
        failures_in_a_row=unit.budget.in_a_row,
    )


def _restore_unit(state: State, saved: SavedUnit) -> Unit:
    phase = Phase[saved.phase]
    return Unit(
        name=saved.name,
        role=saved.role,
        node=saved.node,
        model=saved.model,
        budget=RestartBudget(state.config.max_restarts, saved.recent_failures, saved.failures_in_a_row),
        phase=phase,
        due=state.now + state.config.startup_timeout if phase is Phase.LOADING else saved.due,
        start=saved.start,
        starts=saved.starts,
        serving_since=saved.serving_since,
        failure=saved.failure,
    )
