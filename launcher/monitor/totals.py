"""Sums of counters whose keepers come and go. They never go back."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

from typing_extensions import NamedTuple

Key = TypeVar("Key", bound=Hashable)


class Reading(NamedTuple, Generic[Key]):
    key: Key  # of the sum that it belongs to
    keeper: Hashable  # A new one counts from zero.
    counts: dict[str, float]


class Totals(Generic[Key]):
    def __init__(self) -> None:
        self.sums: defaultdict[Key, Counter[Any]] = defaultdict(Counter)
        self._last: dict[tuple[Key, Hashable], dict[str, float]] = {}

    def update(self, readings: Iterable[Reading[Key]]) -> None:
        """A keeper that is left out must not come back."""
        last, self._last = self._last, {}
        for key, keeper, counts in readings:
            before = last.get((key, keeper), {})
            self.sums[key].update({name: count - before.get(name, 0) for name, count in counts.items()})
            self._last[key, keeper] = counts
