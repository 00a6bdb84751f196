"""How soon, and how often, something that died is started again."""

from itertools import pairwise

WINDOW_S = 120.0
_STABLE_S = 10.0  # What lasted this long is in no crash loop, so a delay would only lengthen the pause.
_FIRST_DELAY_S = 0.1
_LONGEST_DELAY_S = 3.0


class RestartBudget:
    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._spent: list[float] = []

    def spend(self, now: float) -> float | None:
        """Seconds to wait before the restart, or None if the budget is spent."""
        self._spent = [*(then for then in self._spent if now - then < WINDOW_S), now]
        if len(self._spent) > self._max_restarts:
            return None
        delay = 0.0
        for earlier, later in pairwise(self._spent):
            delay = min(max(2 * delay, _FIRST_DELAY_S), _LONGEST_DELAY_S) if later - earlier < _STABLE_S else 0.0
        return delay

    def refund(self, spent_at: float) -> None:
        if spent_at in self._spent:
            self._spent.remove(spent_at)

    def reset(self) -> None:
        self._spent.clear()
