"""The cluster's counters. Each process reports what it has counted since its last report, so they never go back."""

from collections import Counter, defaultdict
from typing import Any

from launcher.protocol.events import Counts

Sums = defaultdict[str, Counter[Any]]  # by label, then by name


class Totals:
    def __init__(self) -> None:
        self.by_subject: defaultdict[str, Sums] = defaultdict(lambda: defaultdict(Counter))

    def add(self, counts: Counts) -> None:
        for subject, by_label in counts.items():
            for label, growth in by_label.items():
                self.by_subject[subject][label].update(growth)

    def sum(self, subject: str, name: str) -> Any:
        """Over all labels."""
        return sum(sums[name] for sums in self.by_subject[subject].values())
