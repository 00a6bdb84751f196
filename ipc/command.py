"""How one of Paddock's processes starts another, and sees that it ends.

Small processes use this too, so it imports neither zmq nor numpy.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ipc.libc import libc

if TYPE_CHECKING:
    import asyncio.subprocess

Process = subprocess.Popen[bytes]
ALLOCATIONS_PER_COLLECTION = 20_000  # At Python's 700, a tenth of a start-up goes to collecting nothing.

# `python -m` would put the working folder first on the path, where a user's own worker.py or ipc.py would shadow ours.
# `python -P` prevents that, but Python 3.10 lacks it.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    f"import gc; gc.set_threshold({ALLOCATIONS_PER_COLLECTION}); "
    "sys.stdout and sys.stdout.reconfigure(errors='backslashreplace'); "  # The locale may lack a letter that it prints.
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)
_PR_SET_PDEATHSIG = 1
_LOOK_S = 0.02
_REAP_S = 1.0  # A process that is stuck in a driver outlasts SIGKILL.


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs a module in this interpreter, with unbuffered output and without the working folder on its path."""
    return [sys.executable, "-u", "-c", _RUN_MODULE, module, *arguments]


def start(command: list[str], *, tied: bool = True, **options: Any) -> Process:
    """The options are `Popen`'s. The child reads nothing, unless they give it an input.

    The kernel kills a tied child when the *thread* that started it ends. A child that must outlast that thread cannot
    be tied, and must have a way of its own to end with this process.
    """
    return subprocess.Popen(command, **_defaults(tied) | options)


async def start_async(command: list[str], **options: Any) -> "asyncio.subprocess.Process":
    """As `start`, but the running event loop serves its pipes and reaps it."""
    import asyncio  # The other callers start sooner without it.

    return await asyncio.create_subprocess_exec(*command, **_defaults(tied=True) | options)


@contextmanager
def running(command: list[str], **options: Any) -> Iterator[Process]:
    """A child that is stopped when the block ends."""
    process = start(command, **options)
    try:
        yield process
    finally:
        stop(process)


def run(command: list[str], timeout_s: float, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    """Runs a helper to its end, and keeps what it printed. Raises `subprocess.TimeoutExpired`."""
    with running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output, errors = process.communicate(stdin, timeout_s)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def exit_status(process: Process, wait_s: float = 0) -> int | None:
    """None while it runs, and a signal's number negated. It stays unreaped, so that `kill` still finds its group."""
    deadline = time.monotonic() + wait_s
    while process.returncode is None:
        if ended := os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
            return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        if time.monotonic() >= deadline:
            break
        time.sleep(_LOOK_S)
    return process.returncode


def kill(process: Process) -> None:
    """If it has a session of its own, whatever it started dies too. Until it is reaped, no other can have its id."""
    if process.returncode is None:
        send = os.killpg if os.getpgid(process.pid) == process.pid else os.kill
        send(process.pid, signal.SIGKILL)


def stop(process: Process) -> None:
    """Kills it, closes its pipes and reaps it."""
    kill(process)
    for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
        with suppress(BrokenPipeError):
            pipe.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_REAP_S)


def die_with(parent_pid: int) -> None:
    """It runs between fork and exec, so that no moment is unguarded."""
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def _defaults(tied: bool) -> dict[str, Any]:
    return {"stdin": subprocess.DEVNULL, "preexec_fn": partial(die_with, os.getpid()) if tied else None}
