"""Spawns, watches and reaps this host's processes, carries their messages, and holds their spares and weights."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ipc.channel import Hub
from ipc.group import create_group
from ipc.memory import Memfd
from ipc.messages import Assign, Hello, WorkerSettings
from launcher.names import worker_name
from launcher.plan import ReplicaPlan
from launcher.supervision.process import Process
from launcher.supervision.units import Death
from launcher.supervision.watchdog import Watchdog

log = logging.getLogger(__name__)
TICK_S = 0.1
_MESSAGES_PER_TURN = 256  # Then HTTP gets its turn.


class Host:
    """It lives on the event loop's thread, which lasts as long as the launcher: children die with that thread."""

    def __init__(
        self,
        runner: str,
        hang_timeout_s: float,
        on_message: Callable[[str, Any], None],
        on_death: Callable[[Death], None],
    ) -> None:
        self._runner, self._hang_timeout_s = runner, hang_timeout_s
        self._on_message, self._on_death = on_message, on_death
        self.settings: WorkerSettings | None = None  # set before the first replica starts
        self.named: dict[str, Process] = {}
        self.spare_has_failed = False
        self._processes: dict[int, Process] = {}  # by incarnation
        self._incarnations = itertools.count(1)
        self._weights: dict[tuple[int, int], Memfd] = {}  # by rank, and number of ranks
        # A hang began up to a poll before the last sign of life was seen, and is reported a little after it is judged.
        self._watchdog = Watchdog(hang_timeout_s - min(5 * TICK_S, hang_timeout_s / 4))
        self._hub = Hub()
        self._loop = asyncio.get_running_loop()
        self._receive_is_due = False
        self._loop.add_reader(self._hub.socket.fileno(), self._receive)
        self._receive()

    @property
    def spares(self) -> list[Process]:
        return [process for process in self._processes.values() if process.name is None and not process.doomed]

    def keep_spares(self, count: int) -> None:
        for _ in range(count - len(self.spares)):
            self._spawn("worker", [self._runner])

    def start_replica(self, plan: ReplicaPlan) -> None:
        assert self.settings
        ranks = len(plan.devices)
        group = create_group(ranks)
        self.keep_spares(ranks)
        for rank, process in enumerate(self.spares[:ranks]):
            if (rank, ranks) not in self._weights:
                self._weights[rank, ranks] = Memfd(f"weights-{rank}-of-{ranks}", 0)
            name, weights = worker_name(plan.name, rank), self._weights[rank, ranks].handle
            self.named[name], process.name, process.keeps = process, name, group
            device, cores = plan.devices[rank], plan.cores[rank]
            self.send(name, Assign(name, plan.name, rank, ranks, device, cores, weights, group.handle, self.settings))

    def start_manager(self, name: str) -> None:
        self.named[name] = self._spawn("cache_manager", [])
        self.named[name].name = name

    def send(self, name: str, message: object) -> None:
        if not (process := self.named.get(name)):
            return
        if process.backlog is not None:
            process.backlog.append(message)
            return
        self._hub.send(process.incarnation, message)
        self._receive_soon()  # ZMQ signals its descriptor on edges only, and a send can swallow one.

    def kill(self, name: str) -> None:
        if process := self.named.get(name):
            process.kill()

    def find_hangs(self, teams: list[list[str]], elapsed_s: float) -> None:
        groups = [[self.named[name] for name in team if name in self.named] for team in teams]
        groups += [[spare] for spare in self.spares]
        blamed = self._watchdog.check([{each.pid: each.signs() for each in group} for group in groups], elapsed_s)
        for process in self._processes.values():
            if reason := blamed.get(process.pid):
                process.end_hang(f"{reason} within --hang-timeout ({self._hang_timeout_s:g} s)", self._on_death)

    async def close(self, spared: set[str], deadline_s: float) -> None:
        """Kill every child but those named, and wait for all of them to end."""
        for process in self._processes.values():
            if process.name not in spared:
                process.kill()
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline_s):
                while self._processes:
                    await asyncio.sleep(0.01)

    def _spawn(self, module: str, arguments: list[str]) -> Process:
        number = next(self._incarnations)
        self._processes[number] = Process(module, self._hub.address, number, arguments, partial(self._reap, number))
        return self._processes[number]

    def _reap(self, incarnation: int) -> None:
        self._receive()  # Its last reports still count.
        process = self._processes.pop(incarnation)
        expected = process.doomed
        death = process.reap()
        if process.name:
            del self.named[process.name]
            self._on_death(death)
        elif not expected:
            self.spare_has_failed = True
            log.warning("a spare worker %s", death.cause)

    def _receive_soon(self) -> None:
        if not self._receive_is_due:
            self._receive_is_due = True
            self._loop.call_soon(self._receive)

    def _receive(self) -> None:
        self._receive_is_due = False
        for count, (incarnation, message) in enumerate(self._hub.receive(), 1):
            # The one place where a reaped process's late messages are dropped.
            if process := self._processes.get(incarnation):
                self._deliver(process, message)
            if count == _MESSAGES_PER_TURN:
                self._receive_soon()
                return

    def _deliver(self, process: Process, message: Any) -> None:
        if isinstance(message, Hello):
            backlog, process.backlog = process.backlog or [], None
            for waiting in backlog:
                self._hub.send(process.incarnation, waiting)
        elif process.name:
            self._on_message(process.name, message)
