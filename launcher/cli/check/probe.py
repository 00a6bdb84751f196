"""Runs each probe in a process of its own, so that a crash or a hang in a driver is one row of the report."""

import json
import os
import pkgutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, Literal

from ipc.child import FATAL_PREFIX
from ipc.command import Process, exit_status, python_command, running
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
        started = [stack.enter_context(_started(probe, environment)) for probe in probes]
        return [
            _judge(probe, exit_status(process, end - time.monotonic()), output, deadline_s)
            for probe, (process, output) in zip(probes, started, strict=True)
        ]


@contextmanager
def _started(probe: Probe, environment: dict[str, str]) -> Iterator[tuple[Process, IO[bytes]]]:
    command = python_command(__name__, probe.function, json.dumps(probe.arguments))
    with (
        tempfile.TemporaryFile("a+b") as output,
        running(command, stdout=output, stderr=output, env=os.environ | environment, start_new_session=True) as process,
    ):
        yield process, output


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
        verdict, code = _RESULT_PREFIX + pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2])), 0
    except Exception as error:
        verdict, code = f"{FATAL_PREFIX}{type(error).__name__}: {error}", 1
    print("\n" + " ".join(verdict.split()))
    os._exit(code)  # A runtime's teardown can crash or hang, which says nothing of the probe.
