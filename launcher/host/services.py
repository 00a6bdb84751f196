"""Keeps a front end or the controller running. Unlike a worker, it has no restart budget and is never given up."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from ipc.codec import decode, encode
from launcher.host.process import Process
from launcher.host.processes import Processes
from launcher.protocol.control import Death
from launcher.protocol.events import Event, Figures
from launcher.protocol.hosts import ServiceReport
from launcher.protocol.mail import Envelope
from launcher.protocol.names import on_node
from launcher.settings.config import Config

_RETRY_S = 1.0  # after a start that never became ready
_LEAST_START_S = 30.0


def start_deadline_s(config: Config) -> float:
    """A short --startup-timeout is meant for workers, so it leaves a service the time for its imports."""
    return max(config.startup_timeout, _LEAST_START_S)


class Service:
    def __init__(
        self,
        name: str,
        module: str,
        processes: Processes,
        *,
        node: str,
        descriptors: Sequence[int] = (),
        on_start: Callable[["Service"], None],
        on_envelope: Callable[["Service", Envelope], None],
        on_end: Callable[["Service", Death], None],
        report: Callable[[object], None],
    ) -> None:
        """`on_start` sends a new process its task. `report` tells the first launcher."""
        self.name, self._module, self._processes, self._node = name, module, processes, node
        self._descriptors = descriptors
        self._on_start, self._on_envelope, self._on_end, self._report = on_start, on_envelope, on_end, report
        self.is_ready = False  # Its owner says when.
        self._is_wanted = False
        self._process: Process | None = None
        self._spare: Process | None = None
        self._restarts = 0
        self._last_exit: str | None = None
        self._exited_at = time.monotonic()
        self._wait_s = 0.0  # until the next process may be spawned
        self._loading_s = 0.0

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        self._is_wanted = True
        self._run()

    def stop(self) -> None:
        """Kill the process, and drop its last messages. No other is spawned until `start` is called."""
        self._is_wanted = self.is_ready = False
        if self._process:
            self._process.kill()
            self._process.name = None
            self._process = None

    def let_end(self) -> None:
        """Do not restart the process, which is being told to exit."""
        self._is_wanted = False

    def keep_spare(self) -> None:
        """Spawn a spare, which does its imports now so that it can take over at once."""
        if not self._spare and self._wait_s <= 0:
            self._spare = self._spawn()

    def send(self, message: object) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        if self._process:
            self._processes.send(self._process, data)

    def tick(self, elapsed_s: float) -> None:
        self._wait_s -= elapsed_s
        self._run()

    def add_loading_time(self, elapsed_s: float) -> float:
        """Returns how long the process has been loading, which the watchdog excuses, or 0 if it is not."""
        process = self._process
        is_loading = process and not (process.is_serving or process.doomed)
        self._loading_s = self._loading_s + elapsed_s if is_loading else 0.0
        return self._loading_s

    def end_hang(self, reason: str) -> None:
        if process := self._process:
            process.end_hang(reason, partial(self.on_death, process, was_killed=True))

    def describe(self) -> ServiceReport:
        unready = "restarting" if self._restarts else "starting"
        state = "ready" if self.is_ready else unready
        return ServiceReport(self.name, state, self._restarts, self._last_exit, time.monotonic() - self._exited_at)

    def on_message(self, process: Process, data: bytes) -> None:
        for envelope in decode(data):
            self._on_envelope(self, envelope)

    def on_death(self, process: Process, death: Death, *, was_killed: bool) -> None:
        """Start the next process. The last has been reaped, or has lingered after SIGKILL and is no longer heard."""
        if process is self._spare:
            self._spare, self._wait_s = None, _RETRY_S
        if process is not self._process:
            return
        was_ready, self.is_ready = self.is_ready, False
        self._process = None
        process.name = None  # `Processes` passes on no message from a process without a name.
        if not self._is_wanted:
            return
        self._restarts += 1
        self._last_exit, self._exited_at = death.cause, time.monotonic()
        self._wait_s = 0 if was_ready else _RETRY_S
        subject, kind = on_node(self.name, self._node), "hung" if death.is_hang else "died"
        details = "".join(f"\n    | {line}" for line in death.last_lines)
        self._report(Event(kind, subject, f"{subject} {death.cause}", logging.ERROR, details))
        self._report(Figures(0, {"service": {self.name.partition("-")[0]: {"restarts": 1}}}))
        self._on_end(self, death)
        self._run()

    def _run(self) -> None:
        if self._is_wanted and not self._process and self._wait_s <= 0:
            self._process, self._spare = self._spare or self._spawn(), None
            if self._process:
                self._process.take_name(self.name)
                self._loading_s = 0.0
                self._on_start(self)

    def _spawn(self) -> Process | None:
        try:
            return self._processes.spawn(self, self._module, descriptors=self._descriptors)
        except OSError as error:
            subject, self._wait_s = on_node(self.name, self._node), _RETRY_S
            self._report(Event("failed", subject, f"{subject} could not be started: {error}", logging.ERROR))
            return None
