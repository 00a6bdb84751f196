"""The restarts, scalings and drains that operators ask for. Each is answered once the replicas are at rest again.

A change is in the record, so that it is not made twice when its front end asks a new controller for it again.
"""

from ipc.errors import Refused
from launcher.control.capacity import Capacity
from launcher.control.drains import Drains
from launcher.control.effects import Effects
from launcher.control.memory_check import MemoryCheck
from launcher.control.state import Change, State
from launcher.control.supervision.supervisor import Supervisor
from launcher.control.units import Phase
from launcher.protocol.control import ChangeRequest, Drain, Restart, Scale, Undrain
from launcher.protocol.events import Answer
from launcher.protocol.front_ends import UPDATING
from launcher.protocol.mail import Address
from launcher.settings.config import COUNT_SETTINGS, flag, roles

_MOST_CHANGES = 256  # that may be under way at once


class _NotNow(Exception):
    """The change cannot be made at the moment, but may be asked for again."""


class Changes:
    def __init__(
        self, state: State, effects: Effects, supervisor: Supervisor, capacity: Capacity, memory: MemoryCheck
    ) -> None:
        self._state, self._effects = state, effects
        self._supervisor, self._capacity, self._memory = supervisor, capacity, memory
        self._drains = Drains(state, effects, capacity)

    def hear(self, asker: Address, request: ChangeRequest) -> None:
        self._state.askers[request.id] = asker
        if request.id not in self._state.changes:
            self._state.requests.append(request)

    def begin(self) -> None:
        state = self._state
        requests, state.requests = state.requests, []
        for request in requests:
            try:
                if len(state.changes) >= _MOST_CHANGES:
                    raise _NotNow(f"{_MOST_CHANGES} changes are under way: try again when they have ended.")
                starting = self._make(request)
            except (Refused, _NotNow) as error:
                self._answer(request.id, 400 if isinstance(error, Refused) else 503, str(error))
            else:
                due = state.now + state.config.startup_timeout * len(state.replicas)
                state.changes[request.id] = Change(request.id, starting, due)

    def finish(self) -> None:
        state = self._state
        for change in list(state.changes.values()):
            if change.id in state.askers and not state.is_changing:
                replicas = filter(None, map(state.replicas.get, change.replicas))
                if failed := next((each for each in replicas if each.phase is Phase.GIVEN_UP), None):
                    self._answer(change.id, 503, f"{failed.name} did not start: {failed.failure}.")
                else:
                    self._answer(change.id, 200, "")
            elif state.now > change.due:
                self._answer(change.id, 503, "The replicas are still changing: `paddock status` shows them.")

    def _answer(self, change: int, status: int, error: str) -> None:
        self._state.changes.pop(change, None)
        if asker := self._state.askers.pop(change, None):
            self._effects.tell_front_end(asker, Answer(change, status=status, error=error))

    def _make(self, request: ChangeRequest) -> list[str]:
        """Returns the replicas that must start."""
        if self._state.is_updating:
            raise _NotNow(UPDATING)
        match request:
            case Restart():
                return self._restart(request.name)
            case Scale():
                return self._scale(request.counts)
            case Drain():
                return self._drains.drain(request.name)
            case Undrain():
                return self._drains.undrain(request.name)

    def _restart(self, name: str | None) -> list[str]:
        known = [plan.name for plan in self._state.plans]
        names = known if name is None else [name.partition(".")[0]]  # A worker stands for its replica.
        if not set(names) <= set(known):
            raise Refused(f"There is no replica {name!r}: the cluster has {', '.join(known)}.")
        for each in names:
            self._supervisor.replace(self._state.replicas[each])
        return names

    def _scale(self, asked: dict[str, int]) -> list[str]:
        state, known = self._state, roles(self._state.config)
        if not asked or not asked.keys() <= known.keys():
            flags = " or ".join(flag(COUNT_SETTINGS[role]) for role in known)
            raise Refused(f"This cluster's roles are {' and '.join(known)}: scale it with {flags}.")
        if min(asked.values()) < 1:
            raise Refused("Each role needs at least one replica: use `paddock stop` to end the cluster.")
        if any(replica.wanted is None for replica in state.replicas.values()):
            raise _NotNow("A replica is still leaving: try again in a moment.")
        plans = self._capacity.try_out(asked)
        self._memory.check(plans)
        added = [plan.name for plan in plans if plan.name not in state.replicas]
        counts = " and ".join(f"{count} {role}" for role, count in asked.items())
        self._effects.note("scaled", "cluster", f"scaled to {counts} replica(s), on request")
        self._capacity.scale(asked)
        return added
