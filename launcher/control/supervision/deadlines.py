"""Finds the hangs that the watchdog cannot: it excuses a process that is loading, and watches only the main thread."""

from launcher.control.units import STARTING, Manager, Phase, Unit
from launcher.settings.config import Config


def overdue(unit: Unit, config: Config, now: float, *, has_served: bool) -> str | None:
    """What the unit has failed to do in time."""
    within = f"within --startup-timeout ({config.startup_timeout:g} s)"
    if isinstance(unit, Manager) and unit.phase is Phase.READY:
        if unit.asked_at and now > unit.asked_at[0] + config.startup_timeout:
            return f"{unit.name} did not make its pools {within}"
        if unit.usage.stuck_copies and now > unit.stuck_since + config.hang_timeout:
            return f"{unit.name} hung: a copy stayed stuck for --hang-timeout ({config.hang_timeout:g} s)"
    # A replica that waits for its pools is not to blame, and restarting it would not bring them.
    is_excused = has_served and not isinstance(unit, Manager) and unit.phase is Phase.OPENING
    if unit.phase in STARTING and now > unit.due and not is_excused:
        advice = ": if the weights were still loading, raise it" if unit.phase is Phase.LOADING else ""
        return f"{unit.name} was not ready {within}{advice}"
    return None
