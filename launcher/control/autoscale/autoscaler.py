"""Moves devices between prefill and decode, and says how many replicas each role would like.

No one knows how long a load will last. So a move is made once the present split has wasted as much as the move would,
there and back. It must also have seen enough requests to rule out chance: the smaller the gain, the more it takes.
"""

import logging
import math
from collections import Counter
from dataclasses import dataclass, replace

from ipc.errors import Refused
from launcher.control.autoscale.demand import Demand
from launcher.control.autoscale.memory import Move, direction
from launcher.control.autoscale.splits import Split, all_splits, count_devices, strain
from launcher.control.capacity import Capacity
from launcher.control.effects import Effects
from launcher.control.memory_check import MemoryCheck
from launcher.control.state import State
from launcher.control.units import Phase
from launcher.planning.plan import ReplicaPlan
from launcher.protocol.events import Counts, Json
from launcher.settings.config import MAX_WORKERS

_BUSY = 0.75  # Beyond this share of their time, a role's replicas are too few.
_SLACK = 0.5  # Below this share they are too many, and no move to them is worth making.
_LEAST_GAIN = 0.03  # of the cluster's capacity
_LEAST_COST_S = 3.0  # of the whole cluster's time, however quick a move is: a leaving replica's cache is lost
_ENOUGH_EVIDENCE = 4.0  # Over n requests, chance shows a gain of about 1/sqrt(n). This is twice that, squared.
_FORGETTING_S = 60.0  # How fast a case fades once the load stops bearing it out.
# A move counts as a reversal if it takes back the last one within _SOON_S plus the time of _SOON_MOVES moves.
_SOON_S, _SOON_MOVES = 60.0, 10
_MOST_REVERSALS = 5
_MOST_TRIES = 8  # Laying out a large cluster is slow.


@dataclass
class _Case:
    """The evidence that the present split should change."""

    split: Split
    direction: int = 0
    wasted_s: float = 0.0  # of the whole cluster's time
    evidence: float = 0.0
    due_s: float = _LEAST_COST_S  # the waste at which a move is next laid out
    obstacle: str | None = None  # why the last move that was laid out did not fit


class Autoscaler:
    def __init__(self, state: State, effects: Effects, capacity: Capacity, memory: MemoryCheck) -> None:
        self._state, self._effects, self._capacity, self._memory = state, effects, capacity, memory
        self._demand = Demand(state)
        self._wanted: Split = {}
        self._unjudged_s = 0.0  # seconds of load that have been measured since `decide` last ran
        self._case = _Case({})
        self._recorded_step_s = 0.0

    def take_in(self, counts: Counts) -> None:
        if self._state.config.autoscale:
            self._unjudged_s += self._demand.take_in(counts)

    def decide(self) -> bool:
        """Returns whether it has learnt something that the record should have."""
        state, learnt = self._state, self._state.learnt
        if not self._unjudged_s:
            return False
        seconds, self._unjudged_s = self._unjudged_s, 0.0
        self._update_wanted()
        if "prefill" in state.counts and not self._reason_to_hold():
            self._learn_cost()
            placed = state.placed
            if (split := {role: placed[role] for role in state.counts}) != self._case.split:
                self._case = _Case(split)
            if self._demand.need:
                self._judge(seconds)
        if math.isclose(self._demand.fixed_s, self._recorded_step_s, rel_tol=0.1):
            return state.learnt is not learnt
        self._recorded_step_s = self._demand.fixed_s
        return True

    def describe(self) -> Json:
        state, need, move = self._state, self._demand.need, self._state.learnt.last_move
        if not state.config.autoscale:
            return {}
        placed = state.placed
        described = {
            "roles": {
                role: {
                    "replicas": placed[role],
                    "demand": round(need[role], 2) if need else None,
                    "desired": self._wanted.get(role, max(count, placed[role])),
                }
                for role, count in state.counts.items()
            },
            "holding": (self._reason_to_hold() or self._case.obstacle) if "prefill" in state.counts else None,
            "last_decision": move
            and {
                "from": move.before,
                "to": move.after,
                "reason": move.reason,
                "ago_s": round(max(state.now - move.at, 0.0), 1),
                "took_s": move.took_s and round(move.took_s, 1),
            },
        }
        return {"autoscale": described}

    def _update_wanted(self) -> None:
        """The wanted number stays while the load is between slack and busy, so an external scaler does not flap."""
        for role, need in self._demand.need.items():
            last = self._wanted.get(role) or self._state.placed[role]
            wanted = max(min(last, math.ceil(need / _SLACK)), math.ceil(need / _BUSY), 1)
            self._wanted[role] = min(wanted, MAX_WORKERS)

    def _reason_to_hold(self) -> str | None:
        state = self._state
        if given_up := next((unit.name for unit in state.units if unit.phase is Phase.GIVEN_UP), None):
            return f"{given_up} is given up"
        is_asked_to_change = state.changes or state.requests or state.leaving or state.is_updating
        if is_asked_to_change or state.is_changing or not state.all_ready:
            return "a change is under way"
        return "a role has no replica" if len(state.placed) < len(state.counts) else None

    def _learn_cost(self) -> None:
        state, learnt, move = self._state, self._state.learnt, self._state.learnt.last_move
        if learnt.move_s is None:  # A move starts replicas, as the cluster's start did.
            started = min(replica.serving_since or state.now for replica in state.replicas.values())
            state.learnt = replace(learnt, move_s=max(started - state.assembled_at, 0.0))
        elif move and move.took_s is None:
            took_s = max(state.now - move.at, 0.0)
            state.learnt = replace(learnt, move_s=(learnt.move_s + took_s) / 2, last_move=replace(move, took_s=took_s))
            self._effects.log(f"the roles have changed to {_words(move.after)}, in {took_s:.0f} s")

    def _judge(self, seconds: float) -> None:
        """Add these seconds to the case against the present split, and try a move once the case is strong enough."""
        state, need, case = self._state, self._demand.outlook, self._case
        split, last, present = case.split, state.learnt.last_move, strain(need, case.split)
        devices = last.devices if last and last.after == split else count_devices(state, split)
        splits = all_splits(state, devices) if present > _SLACK else ()
        better = [each for each in splits if strain(need, each) < present * (1 - _LEAST_GAIN)]
        if not better:
            fading = math.exp(-seconds / _FORGETTING_S)
            case.wasted_s, case.evidence = case.wasted_s * fading, case.evidence * fading
            if case.wasted_s < _LEAST_GAIN:
                self._case = _Case(split)
            return
        better.sort(key=lambda each: strain(need, each))
        if (way := direction(split, better[0])) != case.direction:
            case = self._case = _Case(split, way)
        relief = min(split[role] / better[0][role] for role in split)  # of the role that would grow
        case.wasted_s += (1 - relief) * seconds
        case.evidence += math.log(relief) ** 2 * self._demand.requests_per_s * seconds
        if case.wasted_s < case.due_s or case.evidence < _ENOUGH_EVIDENCE:
            return
        # Requests with no slot to move to would keep their old pool, and with it the device.
        roomy = [each for each in better if each["decode"] >= min(self._demand.held, split["decode"])]
        # A role that the other has starved has more work to come than it shows, so it keeps half of its replicas.
        roomy.sort(key=lambda each: max(0, *(split[role] // 2 - each[role] for role in split)))
        if roomy and (found := self._lay_out(roomy[:_MOST_TRIES])):
            self._weigh(*found, devices)

    def _lay_out(self, splits: list[Split]) -> tuple[Split, list[ReplicaPlan]] | None:
        """The first of the splits that the hosts have the devices and the memory for, with its plans."""
        case, refusals = self._case, []
        for split in splits:
            try:
                plans = self._capacity.try_out(split)
                self._memory.check(plans)
            except Refused as error:
                refusals.append(f"{_words(split)} would be better, but do not fit. {error}")
            else:
                return split, plans
        if not case.obstacle:
            text = f"keeping {_words(case.split)}: {refusals[0]}"
            self._effects.note("autoscale_refused", "cluster", text, logging.WARNING)
        case.obstacle, case.due_s = refusals[0], case.wasted_s + _LEAST_COST_S
        return None

    def _weigh(self, split: Split, plans: list[ReplicaPlan], devices: int) -> None:
        """Make the move if the waste so far exceeds its cost. Each reversal in a row doubles that cost."""
        state, case, need = self._state, self._case, self._demand.outlook
        last, move_s, kept = state.learnt.last_move, state.learnt.move_s or 0.0, {plan.name: plan for plan in plans}
        # A replica that stays is restarted too, if its share of the cores changes.
        stopped = sum(len(plan.devices) for plan in state.plans if plan != kept.get(plan.name))
        reversals = 0
        if last and last.direction != case.direction and state.now - last.at < _SOON_S + _SOON_MOVES * move_s:
            reversals = min(last.reversals + 1, _MOST_REVERSALS)
        if case.wasted_s < (_LEAST_COST_S + 2 * move_s * stopped / devices) * 2**reversals:
            case.obstacle, case.due_s = None, case.wasted_s + 1
            return
        reason = (
            f"prefill has work for {need['prefill']:.1f} replica(s) and decode for {need['decode']:.1f}, "
            f"and a move takes about {move_s:.0f} s"
        )
        self._effects.note("autoscaled", "cluster", f"changing from {_words(case.split)} to {_words(split)}: {reason}")
        state.learnt = replace(state.learnt, last_move=Move(state.now, case.split, split, devices, reversals, reason))
        self._scale(split)
        self._case = _Case(split)

    def _scale(self, split: Split) -> None:
        """Replicas that wait for a host go on waiting, and those that late hosts brought do not become required."""
        state = self._state
        asked, placed = Counter(state.counts), state.placed
        missing, brought = asked - placed, placed - asked
        self._capacity.scale(split)
        for role, count in split.items():
            state.counts[role] = (min(count, asked[role]) if brought else count) + missing[role]


def _words(split: Split) -> str:
    return f"{split['prefill']} prefill and {split['decode']} decode"
