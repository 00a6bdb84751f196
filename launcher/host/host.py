"""Spawns, watches and reaps this host's processes, carries their messages, and holds their spares and weights."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import anyio

from ipc.channel import Hub
from ipc.codec import decode
from ipc.errors import CaptureFailed
from ipc.group import create_group
from ipc.memory import Memfd
from ipc.messages import Assign, Hello, Stop, WorkerSettings
from launcher.control.supervision.units import KILL_DEADLINE_S, Death
from launcher.devices.inventory import Inventory
from launcher.host.clock import TICK_S
from launcher.host.process import Process
from launcher.host.pump import Pump
from launcher.host.report import HostReport, Reporter
from launcher.host.watchdog import Watchdog
from launcher.planning.plan import ReplicaPlan, runs_draft_model
from launcher.protocol.names import worker_name
from launcher.settings.config import Config

_SPARE_DELAY_S = 0.5  # Resumed requests get the cores before a new spare's imports do.
_SPARE_RETRY_S = 5.0
FLUSH_S = 5.0


class Listener(Protocol):
    """Hears what a host's processes do."""

    def on_message(self, name: str, message: Any) -> None: ...
    def on_death(self, death: Death) -> None: ...
    def on_line(self, name: str, text: str) -> None: ...


class Host:
    """It lives on the event loop's thread, which lasts as long as this process: children die with that thread."""

    def __init__(self, config: Config, inventory: Inventory, listener: Listener) -> None:
        self._config, self._inventory, self._listener = config, inventory, listener
        self.settings: WorkerSettings | None = None  # set before the first replica starts
        self._named: dict[str, Process] = {}
        self._processes: dict[int, Process] = {}  # by incarnation
        self._incarnations = itertools.count(1)
        self._weights: dict[int, list[Memfd]] = {}  # by number of ranks, then rank
        self._draft_weights: Memfd | None = None
        self._used_devices: set[str] = set()
        self._spares_wanted = 0
        self._spares_wait_s = 0.0
        # A hang began up to a poll before the last sign of life was seen, and is reported a little after it is judged.
        self._watchdog = Watchdog(config.hang_timeout - min(3 * TICK_S, config.hang_timeout / 4))
        self._reporter = Reporter(inventory)
        self._hub = Hub()
        self._pump = Pump(self._hub.socket, self._deliver)

    def keep_spares(self, count: int) -> None:
        try:
            self._spawn_spares(count)
        except OSError as error:
            self._note_failed_spare(f"could not be started: {error}")

    def start_replica(self, plan: ReplicaPlan) -> None:
        assert self.settings
        ranks = len(plan.devices)
        names = [worker_name(plan.name, rank) for rank in range(ranks)]
        self._spares_wanted = max(self._spares_wanted, ranks * self._config.spares)
        self._spares_wait_s = max(self._spares_wait_s, _SPARE_DELAY_S)  # A restart can fit between two ticks.
        with self._starting(names):
            group = create_group(ranks)
            if ranks not in self._weights:
                self._weights[ranks] = [Memfd(f"weights-{rank}-of-{ranks}", 0) for rank in range(ranks)]
            if self._config.draft_model and not self._draft_weights:
                self._draft_weights = Memfd("weights-draft", 0)
            draft_weights = self._draft_weights.handle if self._draft_weights else None
            self._spawn_spares(ranks)
            for rank, (name, process) in enumerate(zip(names, self._spares, strict=False)):
                self._named[name], process.name, process.group = process, name, group
                process.started_at = time.monotonic()  # Its time as a spare is not this worker's.
                process.has_optional_graphs = self.settings.use_cudagraph and self.settings.graphs_optional
                device = plan.devices[rank]
                is_alone = device not in self._used_devices and self._inventory.slots(device) == 1
                self._used_devices.add(device)
                place = device, plan.cores[rank], self._weights[ranks][rank].handle, group.handle
                draft = draft_weights if runs_draft_model(plan.role, rank) else None
                task = Assign(name, plan.name, rank, ranks, *place, self.settings, plan.threads[rank], is_alone, draft)
                self.send(name, task)

    def start_manager(self, name: str) -> None:
        with self._starting([name]):
            self._named[name] = self._spawn("cache_manager", [])
            self._named[name].name = name

    def send(self, name: str, message: object) -> None:
        if not (process := self._named.get(name)):
            return
        if process.backlog is not None:
            process.backlog.append(message)
            return
        self._hub.send(process.incarnation, message)
        self._pump.read_soon()

    def kill(self, name: str) -> None:
        if process := self._named.get(name):
            process.kill()

    def report(self) -> HostReport:
        return self._reporter.report([each for each in self._processes.values() if each.name or not each.doomed])

    def tick(self, elapsed_s: float) -> None:
        self._find_hangs(elapsed_s)
        self._spares_wait_s -= elapsed_s
        if not all(process.is_serving for process in self._named.values()):
            self._spares_wait_s = max(self._spares_wait_s, _SPARE_DELAY_S)
        elif self._spares_wait_s <= 0:
            self.keep_spares(self._spares_wanted)
            for surplus in self._spares[self._spares_wanted :] if self._named else []:
                surplus.kill()

    async def close(self, *, flush: bool) -> None:
        """End every child. With `flush`, cache managers may first empty their queues to the store."""
        for process in self._processes.values():
            if flush and self._config.kvcache_storage_backend and process.name and not process.group:
                self.send(process.name, Stop())
            else:
                process.kill()
        await self._await_ends(FLUSH_S)
        for process in self._processes.values():
            process.kill()
        await self._await_ends(KILL_DEADLINE_S)
        self._pump.close()

    @property
    def _spares(self) -> list[Process]:
        return [process for process in self._processes.values() if process.name is None and not process.doomed]

    def _find_hangs(self, elapsed_s: float) -> None:
        teams = defaultdict(list)
        for process in self._processes.values():
            teams[process.group or process].append(process)
        blamed = self._watchdog.check([{each.pid: each.signs() for each in team} for team in teams.values()], elapsed_s)
        for process in self._processes.values():
            if reason := blamed.get(process.pid):
                reason += f" within --hang-timeout ({self._config.hang_timeout:g} s)"
                process.end_hang(reason, self._listener.on_death)

    async def _await_ends(self, deadline_s: float) -> None:
        with anyio.move_on_after(deadline_s):
            while self._processes:
                await asyncio.sleep(0.01)

    @contextmanager
    def _starting(self, names: list[str]) -> Iterator[None]:
        """Running out of processes, memory or descriptors is a death like any other."""
        try:
            yield
        except OSError as error:
            for name in names:
                asyncio.get_running_loop().call_soon(
                    self._listener.on_death, Death(name, f"could not be started: {error}")
                )

    def _note_failed_spare(self, cause: str) -> None:
        self._spares_wait_s = _SPARE_RETRY_S
        self._listener.on_line("spare", f"a spare worker {cause}")

    def _spawn_spares(self, count: int) -> None:
        for _ in range(count - len(self._spares)):
            self._spawn("worker", [self._config.runner])

    def _spawn(self, module: str, arguments: list[str]) -> Process:
        number = next(self._incarnations)
        self._processes[number] = Process(
            module,
            arguments,
            self._inventory.environment,
            self._hub.address,
            number,
            on_line=self._listener.on_line,
            on_exit=partial(self._reap, number),
        )
        return self._processes[number]

    def _reap(self, incarnation: int) -> None:
        self._pump.read()  # Its last reports still count.
        process = self._processes.pop(incarnation)
        expected = process.doomed
        death = process.reap()
        if death.cause.startswith(f"raised {CaptureFailed.__name__}:"):
            death = self._without_graphs(process, death)
        if process.name:
            del self._named[process.name]
            self._listener.on_death(death)
        elif not expected:
            self._note_failed_spare(death.cause)

    def _without_graphs(self, process: Process, death: Death) -> Death:
        if not process.has_optional_graphs:
            return replace(death, cause=f"{death.cause}; --no-use-cudagraph serves without graphs")
        assert self.settings
        self.settings = replace(self.settings, use_cudagraph=False)
        return replace(death, drops_graphs=True)

    def _deliver(self, parts: list[bytes]) -> None:
        # The one place where a reaped process's late messages are dropped.
        if not (process := self._processes.get(int(parts[0]))):
            return
        message = decode(parts[1])
        if isinstance(message, Hello):
            backlog, process.backlog = process.backlog or [], None
            for waiting in backlog:
                self._hub.send(process.incarnation, waiting)
        elif process.name:
            self._listener.on_message(process.name, message)
