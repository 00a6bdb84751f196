"""How soon, and how often, something that died is started again."""

from dataclasses import dataclass, field
from itertools import pairwise

WINDOW_S = 120.0
STABLE_S = 60.0  # A unit that serves for this long has ended its run of failures.
_BRIEF_S = 10.0  # After a longer gap between deaths, a delay would only lengthen the pause.
_FIRST_DELAY_S = 0.1
_LONGEST_DELAY_S = 3.0


@dataclass
class RestartBudget:
    """Limits both the failures within a time window and the failures in a row.

    The second limit is for a large model, which loads too slowly to fail that often within the window.
    """

    max_restarts: int
    recent: list[float] = field(default_factory=list)
    in_a_row: list[float] = field(default_factory=list)

    def note_service(self, seconds: float) -> None:
        """Record how long the unit served before it stopped. Call this before `spend`."""
        if seconds >= STABLE_S:
            self.in_a_row.clear()

    def spend(self, now: float) -> float | None:
        """Seconds to wait before the restart, or None if the budget is spent."""
        self.recent = [*(then for then in self.recent if now - then < WINDOW_S), now]
        self.in_a_row.append(now)
        if max(len(self.recent), len(self.in_a_row)) > self.max_restarts:
            self.in_a_row.clear()  # Giving the unit up ends the run of failures.
            return None
        delay = 0.0
        for earlier, later in pairwise(self.recent):
            delay = min(max(2 * delay, _FIRST_DELAY_S), _LONGEST_DELAY_S) if later - earlier < _BRIEF_S else 0.0
        return delay

    def explain(self) -> str:
        """Why `spend` gave None."""
        spent = f"it has spent --max-restarts ({self.max_restarts})"
        if len(self.recent) > self.max_restarts:
            return f"{spent} within {WINDOW_S:g} s"
        return f"{spent} in a row, without serving for {STABLE_S:g} s in between"

    def refund(self, spent_at: float) -> None:
        for spent in (self.recent, self.in_a_row):
            if spent_at in spent:
                spent.remove(spent_at)

    def reset(self) -> None:
        self.recent.clear()
        self.in_a_row.clear()
