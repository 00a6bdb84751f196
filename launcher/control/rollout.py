"""Replaces one model with another, a replica at a time. To roll back is to do the same the other way.

New requests go to the new model about half-way, so about half of the replicas are always in use. An answer ends on
the model that began it, so the last old replica waits until the old model has no request left. If that replica goes
with its host, another one returns to the old model for those requests.
"""

import logging
from collections.abc import Container
from dataclasses import replace

from launcher.control.effects import Effects
from launcher.control.routing.placement import Placement
from launcher.control.state import ModelState, State, Update
from launcher.control.supervision.supervisor import Supervisor
from launcher.control.units import Phase, Replica
from launcher.planning.plan import in_order
from launcher.protocol.control import Expel
from launcher.protocol.jobs import Failure
from launcher.protocol.models import (
    DONE,
    FAILED,
    FETCHING,
    ROLLING,
    ROLLING_BACK,
    KeepModels,
    ModelFetched,
    ModelSpec,
    UpdateStatus,
)
from launcher.settings.config import flag


class Rollout:
    def __init__(self, state: State, effects: Effects, supervisor: Supervisor, placement: Placement) -> None:
        self._state, self._effects, self._supervisor, self._placement = state, effects, supervisor, placement

    def begin(self, spec: ModelSpec) -> None:
        state = self._state
        if state.is_updating or (state.update and state.update.new == spec.number):
            return
        state.models[spec.number] = ModelState.of(spec, state.config)
        given_up = [name for name, replica in state.replicas.items() if replica.phase is Phase.GIVEN_UP]
        name = str(spec.settings["model"])
        state.update = Update(name, state.serving, spec.number, FETCHING, self._next_due(), given_up)
        before = state.models[state.serving].spec.settings
        changed = [flag(each) for each, value in spec.settings.items() if each != "model" and value != before.get(each)]
        text = f"updating to {name}, with the weights {spec.weights}"
        self._effects.note("updating", "cluster", f"{text}, and a new {', '.join(changed)}" if changed else text)

    def hear(self, node: str, fetched: ModelFetched) -> None:
        """A host has fetched a model, or has failed to."""
        state, update = self._state, self._state.update
        if not fetched.error:
            state.hosts[node].models.add(fetched.number)
        elif update and fetched.number == update.new and update.state in (FETCHING, ROLLING):
            host = f"Host {node}" if node else "The first host"
            state.fail_update(f"{host} cannot get it. {fetched.error}")
        elif fetched.number in (state.serving, state.next_model):
            self._effects.report(Expel(node, f"it cannot get the cluster's model. {fetched.error}"))

    def advance(self) -> None:
        state = self._state
        if state.is_updating and not state.is_recovering:
            self._check()
            self._step()
        self._forget_unused()
        self._fail_jobs_outside(state.models)
        self._tell_hosts()

    def describe(self) -> UpdateStatus | None:
        if not (update := self._state.update):
            return None
        replicas = [replica for replica in self._state.replicas.values() if replica.wanted]
        replaced = sum(1 for each in replicas if each.model == update.new and each.serving_since is not None)
        return UpdateStatus(update.new, update.name, update.state, replaced, len(replicas), update.error)

    def _check(self) -> None:
        """Begin to roll once every host has the new model, and to roll back once the update has failed."""
        state, update = self._state, self._update
        if update.state == ROLLING_BACK:
            return
        for replica in state.replicas.values():
            if replica.model == update.new and replica.phase is Phase.GIVEN_UP and replica.name not in update.given_up:
                state.fail_update(f"{replica.name} did not start: {replica.failure}")
        has_work = state.is_changing or any(each.wanted_model == update.old for each in state.replicas.values())
        if state.now > update.due and (has_work or update.state == FETCHING):
            what = "Not every host had it" if update.state == FETCHING else "The next replica was not replaced"
            state.fail_update(f"{what} within --startup-timeout ({state.config.startup_timeout:g} s).")
        if self._update.error:
            self._set(state=ROLLING_BACK, due=self._next_due())
            self._effects.note("rolling_back", "cluster", f"the update has failed. {self._update.error}", logging.ERROR)
            # A host that joined in mid-update may have failed to get the old model. It tries again, or is expelled.
            for host in state.hosts.values():
                host.told_to_keep = None
        elif update.state == FETCHING and self._may_roll():
            self._set(state=ROLLING, due=self._next_due())

    def _may_roll(self) -> bool:
        """Every host must have the new model, and no cache manager of a failed update may be left.

        Such a manager could have the name that the new model's manager needs.
        """
        state, update = self._state, self._update
        is_everywhere = all(update.new in host.models for host in state.hosts.values())
        return is_everywhere and all(manager.model == update.old for manager in state.managers.values())

    def _step(self) -> None:
        """Send new requests to the target model once it has enough replicas, and replace the next replica."""
        state, update = self._state, self._update
        if update.state == FETCHING:
            return
        source, target = (update.old, update.new) if update.state == ROLLING else (update.new, update.old)
        remaining = self._in_turn([each for each in state.replicas.values() if each.wanted_model == source])
        if state.serving != target and self._is_time_to_switch(remaining, target):
            state.serving = target
            self._placement.advance_all()
        if remaining:
            self._replace(remaining[0], target, is_last=len(remaining) == 1)
        else:
            self._wind_up(source)

    def _wind_up(self, source: int) -> None:
        """Every replica has been told to change. The source has jobs left only if its last replica was lost."""
        state = self._state
        is_late = state.now > self._update.due
        jobs = [journal for journal in state.journals.values() if journal.job.model == source]
        # A front end soon withdraws a request that has no token, and submits it for the new model.
        if any(journal.has_output or is_late for journal in jobs):
            self._give_back(source)
        if not state.is_changing and (is_late or not self._has_requests(source)):
            self._finish()

    def _is_time_to_switch(self, remaining: list[Replica], target: int) -> bool:
        """Whether new requests should go to the target, which they do once it has as many replicas as remain.

        If only one replica is left to replace and no other can take over, they wait for it. It would never be idle
        otherwise.
        """
        replicas = self._state.replicas.values()
        others = [each for each in replicas if each.wanted and each.wanted_model == target]
        ready = [each for each in others if each.model == target and each.takes_requests]
        if len(remaining) == 1 and all(each.phase is Phase.GIVEN_UP for each in others):
            return True
        return sum(each.phase is not Phase.GIVEN_UP for each in remaining) <= len(ready)

    def _in_turn(self, replicas: list[Replica]) -> list[Replica]:
        """The order of replacement. Replicas that do not serve go first.

        The roles take turns, so that each model has both roles for as long as possible.
        """
        by_name = {replica.name: replica for replica in replicas}
        plans = in_order(replica.wanted for replica in replicas if replica.wanted)
        # For each replica, how many of its role are left when its turn comes. The role with the most left goes next.
        left = {plan.name: sum(1 for later in plans[i:] if later.role == plan.role) for i, plan in enumerate(plans)}
        return sorted((by_name[name] for name in left), key=lambda each: (each.takes_requests, -left[each.name]))

    def _replace(self, replica: Replica, target: int, *, is_last: bool) -> None:
        """A replica that serves waits for the others to be at rest. The last one waits for its model's requests too."""
        if is_last and replica.phase is Phase.GIVEN_UP:
            self._fail_jobs_outside({target})
        elif is_last and self._has_requests(replica.wanted_model):
            return
        if not (replica.takes_requests and self._state.is_changing):
            self._change_model(replica, target)

    def _give_back(self, model: int) -> None:
        """Give a replica to a model that has lost its last one, if a host that stays can run it."""
        state = self._state
        hosts = {node for node, host in state.hosts.items() if model in host.models and not host.is_leaving}
        able = [each for each in state.replicas.values() if each.node in hosts and each.phase is not Phase.GIVEN_UP]
        if replicas := self._in_turn(able):
            self._effects.log(f"{replicas[0].name} returns to the outgoing model, to finish its answers")
            self._change_model(replicas[0], model)

    def _change_model(self, replica: Replica, model: int) -> None:
        self._supervisor.change_model(replica, model)
        self._set(due=self._next_due())

    def _has_requests(self, model: int) -> bool:
        """A front end that has yet to submit its jobs again may have some."""
        state = self._state
        return bool(state.awaited) or any(journal.job.model == model for journal in state.journals.values())

    def _fail_jobs_outside(self, models: Container[int]) -> None:
        """Fail the waiting jobs of any other model, since only the model that began an answer may finish it."""
        state = self._state
        for journal in [each for each in (*state.finishing, *state.parked.values()) if each.job.model not in models]:
            self._placement.conclude(journal, Failure(503, "The model that began this answer has no replica left."))
            self._placement.advance(journal)

    def _finish(self) -> None:
        update = self._update
        if update.state == ROLLING:
            self._set(state=DONE)
            self._effects.note("updated", "cluster", f"updated to {update.name}")
        else:
            self._set(state=FAILED)
            self._effects.note("rolled_back", "cluster", "the old model serves again", logging.WARNING)

    def _forget_unused(self) -> None:
        state = self._state
        if not state.is_updating and len(state.models) > 1:
            used = {state.serving, *(unit.model for unit in state.units)}
            for number in state.models.keys() - used:
                del state.models[number]
                self._placement.fleets.pop(number, None)

    def _tell_hosts(self) -> None:
        """Packed weights stay on a host while it has replicas, so that a roll-back needs no file."""
        state = self._state
        specs, in_use = [model.spec for model in state.models.values()], {unit.node for unit in state.units}
        for node, host in state.hosts.items():
            order = KeepModels(specs, list(state.models) if node in in_use else [])
            if host.is_surveyed and order != host.told_to_keep:
                host.told_to_keep = order
                host.models.intersection_update(state.models)
                self._effects.tell_host(node, order)

    @property
    def _update(self) -> Update:
        assert self._state.update
        return self._state.update

    def _set(self, *, state: str | None = None, due: float | None = None) -> None:
        update = self._update
        self._state.update = replace(update, state=state or update.state, due=due or update.due)

    def _next_due(self) -> float:
        return self._state.now + self._state.config.startup_timeout
