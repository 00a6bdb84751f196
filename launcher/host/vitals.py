"""The CPU and memory of this host's processes, at a bounded cost and without waiting for any of them."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from launcher.protocol.hosts import Vitals

_CPU_INTERVAL_S = 0.9  # so that a caller that comes each second gets a new figure each time
_MEMORY_INTERVAL_S = 3.0
_MEMORY_CORE_SHARE = 0.002  # Memory is read less often when reading it would take more than this much of a core.


class _Probe:
    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._process.cpu_percent()  # Each call measures from the one before.
        self._cpu_due = time.monotonic() + _CPU_INTERVAL_S
        self._cpu_percent: float | None = None
        self._memory_bytes: int | None = None
        self.memory_due = 0.0

    def vitals(self) -> Vitals:
        if (now := time.monotonic()) >= self._cpu_due:
            self._cpu_due, self._cpu_percent = now + _CPU_INTERVAL_S, self._process.cpu_percent()
        return Vitals(self._cpu_percent, self._memory_bytes)

    def read_memory(self, share: float) -> None:
        """The kernel walks the process's page tables, under a lock that a hung process may hold for ever."""
        began = time.thread_time()
        with suppress(psutil.Error, OSError):
            self._memory_bytes = self._process.memory_full_info().pss
        self.memory_due = time.monotonic() + max(_MEMORY_INTERVAL_S, (time.thread_time() - began) / share)


class Sampler:
    def __init__(self) -> None:
        self._probes: dict[int, _Probe] = {}
        self._reader = threading.Thread()

    def latest(self, pids: Iterable[int]) -> dict[int, Vitals]:
        """Call it about once a second, with all the pids to watch. It never blocks, and gives each pid an entry."""
        result = dict.fromkeys(pids, Vitals())
        known, self._probes = self._probes, {}
        for pid in result:
            with suppress(psutil.Error, OSError):  # It has ended, or the launcher has no descriptor to spare.
                self._probes[pid] = known.get(pid) or _Probe(pid)
                result[pid] = self._probes[pid].vitals()
        due = [probe for probe in self._probes.values() if probe.memory_due <= time.monotonic()]
        if due and not self._reader.is_alive():
            share = _MEMORY_CORE_SHARE / len(self._probes)
            self._reader = threading.Thread(target=_read_memory, args=(due, share), name="vitals", daemon=True)
            self._reader.start()
        return result


def _read_memory(probes: list[_Probe], share: float) -> None:
    for probe in probes:
        probe.read_memory(share)
