"""Spawns, watches and reaps this host's child processes, and carries their messages without decoding them."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import anyio

from ipc.channel import Hub
from ipc.pump import Pump
from launcher.host.clock import TICK_S
from launcher.host.process import Process
from launcher.host.watchdog import Watchdog
from launcher.protocol.control import Death


class Owner(Protocol):
    """Hears what a process does."""

    def on_message(self, process: Process, data: bytes) -> None: ...
    def on_death(self, process: Process, death: Death, *, was_killed: bool) -> None: ...


class Processes:
    """Use it only on the event loop's thread, since the kernel kills a child when the thread that spawned it ends."""

    def __init__(self, hang_timeout: float, environment: dict[str, str], on_line: Callable[[str, str], None]) -> None:
        self._hang_timeout, self._environment, self._on_line = hang_timeout, environment, on_line
        self._children: dict[int, tuple[Process, Owner]] = {}  # by incarnation
        self._incarnations = itertools.count(1)
        # The watchdog's limit is a little under --hang-timeout, because it sees a hang's start up to a tick late, and
        # the report of it takes a moment more.
        self._watchdog = Watchdog(hang_timeout - min(3 * TICK_S, hang_timeout / 4))
        self._hub = Hub()
        self._pump = Pump(self._hub.socket, self._deliver)

    def __iter__(self) -> Iterator[Process]:
        return iter([process for process, _ in self._children.values()])

    def spawn(self, owner: Owner, module: str, *arguments: str, descriptors: Sequence[int] = ()) -> Process:
        """Raises `OSError`."""
        number = next(self._incarnations)
        process = Process(
            module,
            list(arguments),
            self._environment,
            self._hub.address,
            number,
            descriptors=descriptors,
            on_line=self._on_line,
            on_exit=partial(self._reap, number),
        )
        self._children[number] = process, owner
        return process

    def send(self, process: Process, data: bytes) -> None:
        if process.backlog is not None:
            process.backlog.append(data)
        else:
            self._hub.send_encoded(process.incarnation, data)
            self._pump.read_soon()

    def find_hangs(self, elapsed_s: float) -> None:
        teams = defaultdict(list)
        for process in self:
            teams[process.group or process].append(process)
        blamed = self._watchdog.check([{each.pid: each.signs() for each in team} for team in teams.values()], elapsed_s)
        for process, owner in self._children.values():
            if reason := blamed.get(process.pid):
                reason += f" within --hang-timeout ({self._hang_timeout:g} s)"
                process.end_hang(reason, partial(owner.on_death, process, was_killed=True))

    async def await_ends(self, deadline_s: float, module: str | None = None) -> None:
        with anyio.move_on_after(deadline_s):
            while any(module in (None, process.module) for process in self):
                await asyncio.sleep(0.01)

    def close(self) -> None:
        self._pump.close()

    def _reap(self, incarnation: int) -> None:
        self._pump.read()  # Its last reports still count.
        process, owner = self._children.pop(incarnation)
        was_killed = process.doomed
        owner.on_death(process, process.reap(), was_killed=was_killed)

    def _deliver(self, parts: list[bytes]) -> None:
        # The one place where a reaped process's late messages are dropped.
        if not (child := self._children.get(int(parts[0]))):
            return
        process, owner = child
        if process.backlog is not None:  # So this is its `Hello`.
            backlog, process.backlog = process.backlog, None
            for data in backlog:
                self._hub.send_encoded(process.incarnation, data)
        elif process.name:
            owner.on_message(process, parts[1])
