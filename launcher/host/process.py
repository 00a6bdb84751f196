"""One child process: its output, its signs of life, and its end."""

import asyncio
import os
import resource
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ipc.child import FATAL_PREFIX, STACK_SIGNAL
from ipc.command import kill, python_command, start
from ipc.libc import pidfd_open
from ipc.memory import Memfd
from ipc.pulse import Pulse, create_pulse
from ipc.version import LAUNCHER_VERSION_VARIABLE, VERSION
from launcher.host.watchdog import Signs
from launcher.protocol.control import Death

_PIPE_BYTES = 1 << 16
_STACK_DUMP_S = 0.2
_SECRETS = ("PADDOCK_API_KEY", "PADDOCK_ADMIN_KEY", "PADDOCK_CLUSTER_TOKEN")


def prepare_to_spawn() -> None:
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    # The cores belong to the workers' kernels, not to idle thread pools.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


class Process:
    def __init__(
        self,
        module: str,
        arguments: list[str],
        variables: dict[str, str],
        address: str,
        incarnation: int,
        *,
        descriptors: Sequence[int] = (),
        on_line: Callable[[str, str], None],
        on_exit: Callable[[], None],
    ) -> None:
        self.name: str | None = None  # A spare has none.
        self.module, self.incarnation = module, incarnation
        self.backlog: list[bytes] | None = []  # messages that wait for its `Hello`
        self.group: Memfd | None = None  # the memory that its replica's ranks share, which must last as long as they do
        self.has_optional_graphs = False
        self.doomed = False  # It has been killed, or found hung.
        self.started_at = self.progressed_at = time.monotonic()
        self._on_line = on_line
        self._work_seen = self._waits_seen = 0
        self._starved_s = 0.0  # summed over the looks that saw no work
        self._run_delay_s: float | None = None  # the kernel's total, if the last look read it
        self._hang: str | None = None
        self._lines: deque[str] = deque(maxlen=12)
        self._partial_line = b""
        self._pulse_memfd = create_pulse()
        handle = self._pulse_memfd.handle
        self._pulse = Pulse(handle)
        ties = [address, str(incarnation), str(handle.fd), str(handle.inode)]
        environment = {name: value for name, value in os.environ.items() if name not in _SECRETS}
        environment |= variables | {LAUNCHER_VERSION_VARIABLE: VERSION}
        self._output, child_end = os.pipe()
        try:
            self._popen = start(
                python_command(module, *ties, *arguments),
                stdout=child_end,
                stderr=child_end,
                env=environment,
                start_new_session=True,  # Ctrl-C reaches the launcher alone, which then drains.
                pass_fds=descriptors,
            )
        except OSError:
            os.close(self._output)
            raise
        finally:
            os.close(child_end)
        self.pid = self._popen.pid
        self._pidfd = pidfd_open(self.pid)
        os.set_blocking(self._output, False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._output, self._read_output)
        self._loop.add_reader(self._pidfd, on_exit)

    @property
    def is_serving(self) -> bool:
        return self._pulse.watched and not self.doomed

    def take_name(self, name: str) -> None:
        self.name, self.started_at = name, time.monotonic()  # Its time as a spare does not count.

    def signs(self) -> Signs:
        """/proc is read only for a process that has done no work since the last look."""
        pulse, stopped = self._pulse, False
        work, waits = pulse.work, pulse.waits
        earlier_s, self._run_delay_s = self._run_delay_s, None
        if (work, waits) != (self._work_seen, self._waits_seen):
            self.progressed_at = time.monotonic()
        if work == self._work_seen:
            with suppress(OSError):  # Not every kernel keeps scheduler statistics.
                after_name = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2]
                stopped = after_name.startswith((b"T", b"t"))  # by a signal, or by a debugger
                self._run_delay_s = int(Path(f"/proc/{self.pid}/schedstat").read_bytes().split()[1]) / 1e9
                self._starved_s += 0 if earlier_s is None else self._run_delay_s - earlier_s
        self._work_seen, self._waits_seen = work, waits
        is_loading = not pulse.watched and not stopped
        return Signs(work, waits, excused=self.doomed or is_loading, starved_s=self._starved_s)

    def kill(self) -> None:
        """End it, and whatever it started."""
        self.doomed = True
        kill(self._popen)

    def end_hang(self, reason: str, on_lingering: Callable[[Death], None]) -> None:
        """Have it print its stack and die. If it is still there a moment later, kill it and say so."""

        def insist() -> None:
            if self._popen.returncode is None:
                self.kill()
                if self.name:
                    on_lingering(replace(self._death(f"hung: {reason}"), reaped=False))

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
            return self._death(f"hung: {self._hang}")
        if status < 0:
            names = {each.value: each.name for each in signal.Signals}
            return replace(self._death(f"was killed by {names.get(-status, f'signal {-status}')}"), signal=-status)
        if self._lines and self._lines[-1].startswith(FATAL_PREFIX):
            error = self._lines.pop().removeprefix(FATAL_PREFIX).rstrip(".")
            return replace(self._death(f"raised {error}"), exception=error.partition(":")[0])
        return self._death(f"exited with status {status}")

    def _death(self, cause: str) -> Death:
        return Death(self.name or "spare", cause, list(self._lines), self._pulse.suspect, is_hang=bool(self._hang))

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
            self._on_line(self.name or "spare", text)
