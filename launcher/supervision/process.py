"""One child process: its output, its signs of life, and its end."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ipc.child import FATAL_PREFIX, STACK_SIGNAL, die_with
from ipc.pulse import Pulse, create_pulse
from launcher.supervision.units import Death
from launcher.supervision.watchdog import Signs

log = logging.getLogger(__name__)
_PIPE_BYTES = 1 << 16
_STACK_DUMP_S = 0.2
_SECRETS = ("PADDOCK_API_KEY", "PADDOCK_ADMIN_KEY")


class Process:
    def __init__(self, module: str, address: str, incarnation: int, arguments: list[str], on_exit: Callable[[], None]):
        self.name: str | None = None  # A spare has none.
        self.incarnation = incarnation
        self.backlog: list[object] | None = []  # messages that wait for its `Hello`
        self.keeps: object = None  # shared memory that must last as long as it does
        self.doomed = False
        self._hang: str | None = None
        self._lines: deque[str] = deque(maxlen=12)
        self._partial_line = b""
        self._pulse_memfd = create_pulse()
        handle = self._pulse_memfd.handle
        self._pulse = Pulse(handle)
        ties = [address, str(incarnation), str(handle.fd), str(handle.inode)]
        environment = {name: value for name, value in os.environ.items() if name not in _SECRETS}
        self._output, child_end = os.pipe()
        try:
            self._popen = subprocess.Popen(
                # -P keeps a user's own worker.py or ipc.py, in the working folder, from shadowing ours.
                [sys.executable, "-P", "-u", "-m", module, *ties, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=child_end,
                stderr=child_end,
                env=environment,
                start_new_session=True,  # Ctrl-C reaches the launcher alone, which then drains.
                preexec_fn=partial(die_with, os.getpid()),
            )
        finally:
            os.close(child_end)
        self.pid = self._popen.pid
        self._pidfd = os.pidfd_open(self.pid)
        os.set_blocking(self._output, False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._output, self._read_output)
        self._loop.add_reader(self._pidfd, on_exit)

    def signs(self) -> Signs:
        pulse, stopped, starved_ns = self._pulse, False, 0
        with suppress(OSError):  # Not every kernel keeps scheduler statistics.
            stopped = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"Tt"
            starved_ns = int(Path(f"/proc/{self.pid}/schedstat").read_bytes().split()[1])
        return Signs(pulse.work, pulse.waits, self.doomed or not (pulse.watched or stopped), starved_ns / 1e9)

    def kill(self) -> None:
        """End it, and whatever it started. Until it is reaped, no other process can have its id."""
        self.doomed = True
        if self._popen.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)

    def end_hang(self, reason: str, on_lingering: Callable[[Death], None]) -> None:
        """Have it print its stack and die. If it is still there a moment later, kill it and say so."""

        def insist() -> None:
            if self._popen.returncode is None:
                self.kill()
                if self.name:
                    on_lingering(Death(self.name, f"hung: {reason}", list(self._lines), self._pulse.suspect, False))

        self.doomed, self._hang = True, reason
        os.kill(self.pid, STACK_SIGNAL)
        os.kill(self.pid, signal.SIGCONT)  # A stopped process can print its stack only once it runs.
        self._loop.call_later(_STACK_DUMP_S, insist)

    def reap(self) -> Death:
        """Call it once `on_exit` has been called."""
        self.kill()
        status = self._popen.wait()
        self._read_output()
        self._log(self._partial_line)
        for fd in (self._output, self._pidfd):
            self._loop.remove_reader(fd)
            os.close(fd)
        if self._hang:
            cause = f"hung: {self._hang}"
        elif status < 0:
            names = {each.value: each.name for each in signal.Signals}
            cause = f"was killed by {names.get(-status, f'signal {-status}')}"
        elif self._lines and self._lines[-1].startswith(FATAL_PREFIX):
            cause = f"raised {self._lines.pop().removeprefix(FATAL_PREFIX).rstrip('.')}"
        else:
            cause = f"exited with status {status}"
        return Death(self.name or "spare", cause, list(self._lines), self._pulse.suspect)

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._output, _PIPE_BYTES)
            if not data:
                self._loop.remove_reader(self._output)
            *lines, rest = (self._partial_line + data).split(b"\n")
            self._partial_line = rest[-_PIPE_BYTES:]
            for line in lines:
                self._log(line)

    def _log(self, line: bytes) -> None:
        if text := line.decode(errors="backslashreplace").rstrip():
            self._lines.append(text)
            log.info("[%s] %s", self.name or "spare", text)
