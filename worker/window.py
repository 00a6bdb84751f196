"""Keeps a worker from running far ahead of its requests' journals. It does no I/O.

Tokens that are reported to a controller which has died or hangs are lost, and are computed again. So a worker asks for
an `Ack` now and then, and pauses when it is a block ahead of the last.
"""

from collections import Counter, deque
from dataclasses import replace

from ipc.leases import Progress, Released, Report

_REMEMBERED = 2048  # leases that were let go; more than a replica can finish while no controller feeds it


class Window:
    def __init__(self, block_size: int, most_draft_tokens: int) -> None:
        # This leaves room for the step that closes the window to add a draft, or to be overlapped by one more step.
        self._size = max(block_size - most_draft_tokens - 1, 2)
        self._ahead = 0  # the most tokens that a sequence can have gained since the last `Ack`
        self._asked = 0  # how many of those the awaited `Ack` covers
        self._let_go: deque[Progress] = deque(maxlen=_REMEMBERED)

    @property
    def is_open(self) -> bool:
        return not self._asked or self._ahead < self._size

    def stamp(self, report: Report) -> Report:
        """Count a report's tokens, and set its `wants_ack` if one is due. Every report passes through here."""
        self._let_go += (each for each in report.progress if each.let_go)
        tokens = Counter(each.lease for each in report.progress if each.token)
        self._ahead += max(tokens.values(), default=1 if report.plain else 0)
        if self._asked or self._ahead < self._size // 2:
            return report
        self._asked = self._ahead
        return replace(report, wants_ack=True)

    def acknowledge(self) -> None:
        self._ahead, self._asked = self._ahead - self._asked, 0

    def begin_epoch(self, epoch: int, let_go: list[Progress]) -> Released:
        """The answer to a new controller: how far the worker got with each lease that it let go of lately."""
        self._ahead = self._asked = 0
        self._let_go += let_go
        sound = [each for each in self._let_go if not each.error]
        return Released(epoch, [each.lease for each in sound], [each.computed for each in sound])
