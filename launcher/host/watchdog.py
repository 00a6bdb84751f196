"""Finds hung processes by their progress. It does no I/O and reads no clock."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Signs:
    """One look at a process."""

    work: int  # layers computed and idle polls made
    waits: int  # polls made while waiting for another rank
    excused: bool  # It is being killed already, or it is still loading and no signal has stopped it.
    starved_s: float  # total time that it was ready to run but had no core


@dataclass
class _Record:
    signs: Signs
    silent_s: float = 0.0  # since either counter moved
    workless_s: float = 0.0  # since it last did work


class Watchdog:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._records: dict[int, _Record] = {}

    def check(self, teams: list[dict[int, Signs]], elapsed_s: float) -> dict[int, str]:
        """A team is one replica's ranks, or one other process, by pid. Returns the pids to blame, and why."""
        self._records = {pid: self._update(pid, signs, elapsed_s) for team in teams for pid, signs in team.items()}
        blamed = {}
        for team in filter(None, teams):
            silent = max(team, key=lambda pid: self._records[pid].silent_s)
            if self._records[silent].silent_s >= self._timeout_s:
                blamed[silent] = "it made no progress"
            elif all(self._is_only_waiting(self._records[pid]) for pid in team):
                blamed[next(iter(team))] = "every rank waited for another"
        return blamed

    def _is_only_waiting(self, record: _Record) -> bool:
        return record.workless_s >= self._timeout_s and record.silent_s == 0

    def _update(self, pid: int, signs: Signs, elapsed_s: float) -> _Record:
        last = self._records.get(pid)
        if last is None or signs.excused or signs.work != last.signs.work:
            return _Record(signs)
        lost_s = elapsed_s - (signs.starved_s - last.signs.starved_s)  # A busy machine is not a hang.
        has_waited = signs.waits != last.signs.waits
        return _Record(signs, silent_s=0 if has_waited else last.silent_s + lost_s, workless_s=last.workless_s + lost_s)
