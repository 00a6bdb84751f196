"""How soon, and how often, something that died is started again."""

WINDOW_S = 120.0
_FIRST_DELAY_S = 0.1
_LONGEST_DELAY_S = 3.0


class RestartBudget:
    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._spent: list[float] = []

    def spend(self, now: float) -> float | None:
        """Seconds to wait before the restart, or None if the budget is spent."""
        self._spent = [*(then for then in self._spent if now - then < WINDOW_S), now]
        earlier = len(self._spent) - 1
        if earlier >= self._max_restarts:
            return None
        return min(_FIRST_DELAY_S * 2.0 ** min(earlier - 1, 32), _LONGEST_DELAY_S) if earlier else 0.0

    def refund(self, spent_at: float) -> None:
        if spent_at in self._spent:
            self._spent.remove(spent_at)

    def reset(self) -> None:
        self._spent.clear()
