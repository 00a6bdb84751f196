"""How a unit ends: who is named, what is killed, and whether it may start again. It does no I/O and reads no clock."""

import logging
from collections.abc import Sequence
from functools import partial

from ipc.messages import Usage
from launcher.control.routing.router import Router
from launcher.control.supervision.probes import Probes
from launcher.control.supervision.sharing import Sharing
from launcher.control.supervision.units import KILL_DEADLINE_S, Death, Exit, Manager, Phase, Processes, Replica, Unit
from launcher.protocol.events import note
from launcher.settings.config import Config


class Stops:
    def __init__(
        self,
        config: Config,
        processes: Processes,
        router: Router,
        sharing: Sharing,
        probes: Probes,
        replicas: dict[str, Replica],
    ) -> None:
        self._config, self._processes, self._router = config, processes, router
        self._sharing, self._probes, self._replicas = sharing, probes, replicas
        self.exits: dict[str, Exit] = {}  # the last, by process name
        self.first_cause: str | None = None  # since the cluster was last whole

    def on_death(self, unit: Manager | Replica, death: Death, now: float) -> None:
        if death.reaped:
            unit.alive.discard(death.name)
        if isinstance(unit, Replica):
            unit.suspect = unit.suspect or death.suspect
            if unit.phase is Phase.GIVEN_UP and not unit.alive:
                self._seal(unit)
        if unit.phase not in (Phase.STOPPING, Phase.GIVEN_UP):  # So the rank that failed first is the one named.
            self.exits[death.name] = Exit(death.cause, now)
            cause = f"{unit.describe(death.name)}{unit.node and f' on host {unit.node}'} {death.cause}"
            if death.drops_graphs:
                text = f"{cause}; its host now serves without graphs, as with --no-use-cudagraph"
                note("no_graphs", death.name, text, logging.WARNING)
                self.stop(unit, now, cause)
            else:
                kind = "hung" if death.cause.startswith("hung") else "died"
                self.fail(unit, cause, now, kind, death.name, death.last_lines)

    def fail(self, unit: Unit, cause: str, now: float, kind: str, subject: str, last_lines: Sequence[str] = ()) -> None:
        note(kind, subject, cause, logging.ERROR, "".join(f"\n    | {line}" for line in last_lines))
        unit.failure, self.first_cause = cause, self.first_cause or cause
        if kind == "hung" and unit.serving_since is not None:  # It has served nobody while it hung.
            unit.serving_since += self._config.hang_timeout
        self.stop(unit, now, cause)

    def stop(self, unit: Unit, now: float, reason: str) -> None:
        delay_s = self._config.host_timeout if unit.node else 0  # for which its host may be out of reach
        unit.phase, unit.due = Phase.STOPPING, now + KILL_DEADLINE_S + delay_s
        if unit.serving_since is not None:
            unit.budget.note_service(now - unit.serving_since)
            unit.serving_since = None
        for name in sorted(unit.alive):
            if name not in self.exits or self.exits[name].at < now:  # Otherwise it is the hung one.
                self.exits[name] = Exit(f"was stopped, as {reason}", now)
            self._processes.kill(name)
        if isinstance(unit, Manager):
            self._router.lose({unit.name})
            unit.usage, unit.asked_at = Usage([], None), []
            for replica in (each for each in self._replicas.values() if each.manager is unit):
                self._probes.forget(replica)
                if replica.name in unit.pools:
                    self._sharing.close(replica, now)
                if replica.phase is Phase.STOPPING:
                    replica.failure = None  # The leases that could take the blame have gone, so the manager alone pays.
                elif replica.phase not in (Phase.DOWN, Phase.GIVEN_UP):
                    self.stop(replica, now, reason)
        else:
            self._router.set_ready(unit.name, False)

    def stopped(self, unit: Unit, now: float) -> None:
        """Every process has been reaped, or SIGKILL has had its time."""
        delay: float | None = 0.0
        if unit.failure:
            # A suspect either makes progress or is failed, so deaths that single one out cannot go on for ever.
            refund = partial(unit.budget.refund, now)
            is_free = isinstance(unit, Replica) and self._router.blame(unit.name, unit.suspect, unit.failure, refund)
            delay = 0.0 if is_free else unit.budget.spend(now)
        if unit.alive or delay is None:
            reason = f"SIGKILL did not end it within {KILL_DEADLINE_S:g} s" if unit.alive else unit.budget.explain()
            text = f"{unit.name} is given up: {reason}; `paddock restart` tries again"
            note("given_up", unit.name, text, logging.ERROR)
            unit.phase, unit.failure = Phase.GIVEN_UP, unit.failure or reason
            self.first_cause = self.first_cause or f"{unit.name}: {reason}"
        else:
            unit.phase, unit.due = Phase.DOWN, now + delay
        if isinstance(unit, Replica):
            unit.stale &= unit.phase is Phase.DOWN
            if unit.alive:
                self._router.abandon(unit.name)
            else:
                self._seal(unit)
        elif isinstance(unit, Manager):
            unit.closing.clear()

    def _seal(self, replica: Replica) -> None:
        self._probes.end(replica)
        self._router.seal(replica.name)
