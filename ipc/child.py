"""What every child of the launcher does first and last."""

import faulthandler
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn, TypeVar

from setproctitle import setproctitle

from ipc.channel import Line
from ipc.errors import Refused
from ipc.memory import Handle
from ipc.messages import Hello
from ipc.pulse import Pulse
from ipc.version import LAUNCHER_VERSION_VARIABLE, VERSION

T = TypeVar("T")
IDLE_POLL_MS = 150  # well within the shortest --hang-timeout
STACK_SIGNAL = signal.SIGUSR1  # The child prints its Python stack and dies.
FATAL_PREFIX = "fatal: "  # opens a child's last line, if an exception ended it


class Child:
    """A child's ties to the launcher, from its arguments: address, incarnation, pulse descriptor and inode."""

    def __init__(self) -> None:
        address, incarnation, fd, inode, *self.arguments = sys.argv[1:]
        self.incarnation = int(incarnation)
        self.pulse = Pulse(Handle(os.getppid(), int(fd), int(inode)))
        self.launcher = Line(address, self.incarnation)

    def expect(self, kind: type[T], line: Line | None = None) -> T:
        """Wait for one message. The launcher keeps the deadline."""
        line = line or self.launcher
        while not line.socket.poll(IDLE_POLL_MS):
            self.pulse.note_work()
        received = next(line.receive())
        if not isinstance(received, kind):
            raise RuntimeError(f"expected {kind.__name__}, got {received}")
        return received

    def await_task(self, kind: type[T]) -> T:
        self.launcher.send(Hello())
        return self.expect(kind)


def set_title(title: str) -> None:
    setproctitle(f"paddock: {title}")


def run_child(title: str, main: Callable[[Child], None]) -> NoReturn:
    status = 0
    try:
        faulthandler.enable()
        faulthandler.register(STACK_SIGNAL, chain=True)
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        if (launchers := os.environ.get(LAUNCHER_VERSION_VARIABLE)) != VERSION:
            raise Refused(f"Paddock {VERSION} was installed under a launcher of {launchers or '0.1.0'}: restart that.")
        child = Child()
        set_title(title)
        main(child)
    except BaseException as error:
        if not isinstance(error, Refused):  # That names its own cause.
            traceback.print_exc()
        print(f"{FATAL_PREFIX}{type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr)
        status = 1
    os._exit(status)  # No thread of a runner or a store may keep a finished process alive.
