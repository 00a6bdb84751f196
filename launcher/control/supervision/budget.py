"""How soon, and how often, something that died is started again."""

from itertools import pairwise

WINDOW_S = 120.0
STABLE_S = 60.0  # of serving, which ends a run of failures
_BRIEF_S = 10.0  # After a longer gap between deaths, a delay would only lengthen the pause.
_FIRST_DELAY_S = 0.1
_LONGEST_DELAY_S = 3.0


class RestartBudget:
    """It limits the failures in a window, and those in a row: a large model loads too slowly to fill the window."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._recent: list[float] = []
        self._in_a_row: list[float] = []

    def note_service(self, seconds: float) -> None:
        """How long an incarnation served. Call it before `spend`."""
        if seconds >= STABLE_S:
            self._in_a_row.clear()

    def spend(self, now: float) -> float | None:
        """Seconds to wait before the restart, or None if the budget is spent."""
        self._recent = [*(then for then in self._recent if now - then < WINDOW_S), now]
        self._in_a_row.append(now)
        if max(len(self._recent), len(self._in_a_row)) > self._max_restarts:
            self._in_a_row.clear()  # The run ends with the giving up.
            return None
        delay = 0.0
        for earlier, later in pairwise(self._recent):
            delay = min(max(2 * delay, _FIRST_DELAY_S), _LONGEST_DELAY_S) if later - earlier < _BRIEF_S else 0.0
        return delay

    def explain(self) -> str:
        """Why `spend` gave None."""
        spent = f"it has spent --max-restarts ({self._max_restarts})"
        if len(self._recent) > self._max_restarts:
            return f"{spent} within {WINDOW_S:g} s"
        return f"{spent} in a row, without serving for {STABLE_S:g} s in between"

    def refund(self, spent_at: float) -> None:
        for spent in (self._recent, self._in_a_row):
            if spent_at in spent:
                spent.remove(spent_at)

    def reset(self) -> None:
        self._recent.clear()
        self._in_a_row.clear()
