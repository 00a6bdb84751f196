"""Stops a replica or a cache manager: records the cause, kills its processes, and decides whether it starts again."""

import logging
import signal

from ipc.messages import Usage
from launcher.control.effects import Effects
from launcher.control.routing.router import Router
from launcher.control.state import State
from launcher.control.supervision.probes import Probes
from launcher.control.supervision.sharing import Sharing
from launcher.control.units import AT_REST, Exit, Manager, Phase, Replica, Unit
from launcher.protocol.control import KILL_DEADLINE_S, Death, Kill


class Stops:
    def __init__(self, state: State, effects: Effects, router: Router, sharing: Sharing, probes: Probes) -> None:
        self._state, self._effects = state, effects
        self._router, self._sharing, self._probes = router, sharing, probes

    def on_death(self, unit: Manager | Replica, death: Death) -> None:
        """A host has reported that one of the unit's processes has died or hung. The whole unit is then stopped."""
        if death.reaped:
            unit.alive.discard(death.name)
        if isinstance(unit, Replica):
            unit.suspect = unit.suspect or death.suspect
            if unit.phase is Phase.GIVEN_UP and not unit.alive:
                self._seal(unit)
        if unit.phase not in (Phase.STOPPING, Phase.GIVEN_UP):  # So the rank that failed first is the one named.
            self._state.exits[death.name] = Exit(death.cause, self._state.now)
            where = f" on host {unit.node}" if unit.node else ""
            cause = f"{unit.describe(death.name)}{where} {death.cause}"
            if death.drops_graphs:
                text = f"{cause}; its host now serves without graphs, as with --no-use-cudagraph"
                self._effects.note("no_graphs", death.name, text, logging.WARNING)
                self.stop(unit, cause)
            else:
                self.fail(unit, cause, "hung" if death.is_hang else "died", death.name, death)

    def fail(self, unit: Unit, cause: str, kind: str, subject: str, death: Death | None = None) -> None:
        """Stop a unit for a fault, which `stopped` will take from its restart budget or put down to a job."""
        last_lines = death.last_lines if death else []
        self._effects.note(kind, subject, cause, logging.ERROR, "".join(f"\n    | {line}" for line in last_lines))
        unit.failure = cause
        self._state.first_cause = self._state.first_cause or cause
        # A worker that is killed from outside says nothing of its model, until it has spent its budget.
        was_killed = death is not None and death.signal == signal.SIGKILL
        if unit.serving_since is None and kind != "hung" and not was_killed:
            self._doubt_update(unit, cause)
        if kind == "hung" and unit.serving_since is not None:  # The time that it hung does not count as serving.
            unit.serving_since += self._state.config.hang_timeout
        self.stop(unit, cause)

    def stop(self, unit: Unit, reason: str) -> None:
        """Kill the unit's processes, and give it no more jobs. `stopped` follows once they are reaped."""
        now, exits = self._state.now, self._state.exits
        unit.phase = Phase.STOPPING
        if unit.serving_since is not None:
            unit.budget.note_service(now - unit.serving_since)
            unit.serving_since = None
        for name in unit.alive:
            if name not in exits or exits[name].at < now:  # A hung process is still alive, and keeps its own cause.
                exits[name] = Exit(f"was stopped, as {reason}", now)
        self.kill(unit)
        if isinstance(unit, Manager):
            self._stop_replicas_of(unit, reason)
        elif isinstance(unit, Replica):
            self._router.set_ready(unit, False)

    def kill(self, unit: Unit) -> None:
        out_of_reach_s = self._state.config.host_timeout if unit.node else 0
        unit.due = self._state.now + KILL_DEADLINE_S + out_of_reach_s
        for name in sorted(unit.alive):
            self._effects.tell_host(unit.node, Kill(name))

    def stopped(self, unit: Unit) -> None:
        """Every process has been reaped, or SIGKILL has had its time. Schedule the restart, or give the unit up."""
        state = self._state
        delay: float | None = 0.0
        if unit.failure:
            # A death that helps to single out a poison job is free. Such deaths cannot go on for ever, since a suspect
            # either makes progress or is failed.
            is_free = isinstance(unit, Replica) and self._router.blame(unit)
            delay = 0.0 if is_free else unit.budget.spend(state.now)
        if unit.alive or delay is None:
            reason = f"SIGKILL did not end it within {KILL_DEADLINE_S:g} s" if unit.alive else unit.budget.explain()
            text = f"{unit.name} is given up: {reason}; `paddock restart` tries again"
            self._effects.note("given_up", unit.name, text, logging.ERROR)
            unit.phase, unit.failure = Phase.GIVEN_UP, unit.failure or reason
            state.first_cause = state.first_cause or f"{unit.name}: {reason}"
        else:
            unit.phase, unit.due = Phase.DOWN, state.now + delay
        if isinstance(unit, Replica):
            if unit.phase is Phase.GIVEN_UP:
                unit.stale = False
            if unit.alive:
                self._router.abandon(unit)
            else:
                self._seal(unit)
        elif isinstance(unit, Manager):
            unit.closing.clear()

    def _stop_replicas_of(self, manager: Manager, reason: str) -> None:
        self._router.lose([manager])
        manager.usage, manager.asked_at = Usage([], None), []
        had_pools, manager.is_listening = manager.is_listening, False
        for replica in (each for each in self._state.replicas.values() if each.manager is manager):
            replica.probe = 0  # Its lease has gone with the manager.
            if had_pools and replica.starts:
                self._sharing.close(replica)
            if replica.phase is Phase.STOPPING:
                replica.failure = None  # The leases that could take the blame have gone, so the manager alone pays.
            elif replica.phase not in AT_REST:
                self.stop(replica, reason)

    def _doubt_update(self, unit: Unit, cause: str) -> None:
        """Fail the update if this unit has its new model, and had not been given up before it."""
        if (update := self._state.update) and unit.model == update.new and unit.name not in update.given_up:
            self._state.fail_update(f"The new model did not start: {cause}")

    def _seal(self, replica: Replica) -> None:
        self._probes.end(replica)
        self._router.seal(replica)
