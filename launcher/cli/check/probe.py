"""Runs each probe in a process of its own, so that a crash or a hang in a driver is one row of the report."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Literal

from ipc.child import FATAL_PREFIX, die_with
from ipc.command import python_command
from launcher.cli.check.findings import Finding

_RESULT_PREFIX = "result: "
_TAIL_BYTES = 1 << 16
_LONGEST_DETAIL = 600


@dataclass(frozen=True)
class Probe:
    name: str
    function: str  # module:function. It returns a few words, or raises with the cause.
    arguments: list[Any]
    advice: str  # if it fails
    on_failure: Literal["failed", "warning"] = "failed"  # a warning where a cluster can do without


def run_probes(probes: list[Probe], environment: dict[str, str], deadline_s: float) -> list[Finding]:
    """They run side by side, and whatever they started ends with them."""
    end = time.monotonic() + deadline_s
    with ExitStack() as stack:
        running = [stack.enter_context(_started(probe, environment)) for probe in probes]
        return [
            _judge(probe, _await_status(pid, end), output, deadline_s)
            for probe, (pid, output) in zip(probes, running, strict=True)
        ]


def _await_status(pid: int, end: float) -> int | None:
    """It leaves the process unreaped, so that its id still names its group. A signal's number is negated."""
    while not (ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)):
        if time.monotonic() > end:
            return None
        time.sleep(0.02)
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


@contextmanager
def _started(probe: Probe, environment: dict[str, str]) -> Iterator[tuple[int, IO[bytes]]]:
    with tempfile.TemporaryFile("a+b") as output:
        process = subprocess.Popen(
            python_command(__name__, probe.function, json.dumps(probe.arguments)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | environment,
            start_new_session=True,
            preexec_fn=partial(die_with, os.getpid()),
        )
        try:
            yield process.pid, output
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # A process that is stuck in a driver outlasts SIGKILL.
                process.wait(1)


def _judge(probe: Probe, status: int | None, output: IO[bytes], deadline_s: float) -> Finding:
    output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    lines = [line for line in output.read().decode(errors="replace").splitlines() if line.strip()]
    prefix = _RESULT_PREFIX if status == 0 else FATAL_PREFIX
    detail = next((line.removeprefix(prefix) for line in reversed(lines) if line.startswith(prefix)), None)
    if status == 0 and detail is not None:
        return Finding(probe.name, "ok", detail)
    if status is None:
        detail = f"no answer within {deadline_s:g} s"
    elif detail is None:
        ending = f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        detail = f"{ending}, after printing: {lines[-1].strip()}" if lines else ending
    return Finding(probe.name, probe.on_failure, detail[:_LONGEST_DETAIL], probe.advice)


if __name__ == "__main__":
    try:
        verdict, exit_status = _RESULT_PREFIX + pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2])), 0
    except Exception as error:
        verdict, exit_status = f"{FATAL_PREFIX}{type(error).__name__}: {error}", 1
    print("\n" + " ".join(verdict.split()))
    os._exit(exit_status)  # A runtime's teardown can crash or hang, which says nothing of the probe.
