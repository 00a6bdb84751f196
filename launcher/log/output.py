"""Output that can neither block nor fail its writer, whatever becomes of the pipe, terminal or disk behind it."""

import atexit
import io
import logging
import os
import select
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

MAX_QUEUED_BYTES = 4 << 20  # for each destination
FILE_BYTES, OLD_FILES = 16 << 20, 3
_DRAIN_S = 2.0

log = logging.getLogger(__name__)
_outlets: list["Outlet"] = []


class Outlet(io.RawIOBase):
    """A thread writes what is queued to a descriptor. What does not fit the queue, or cannot be written, is counted."""

    def __init__(self, name: str, fd: int) -> None:
        self.name, self._fd = name, fd
        self.dropped_lines = 0
        self._reported_lines = 0
        self._failing = self._within_line = False
        self._queue: deque[bytes] = deque()  # Its first item stays until it has been written.
        self._queued_bytes = 0
        self._changed = threading.Condition()
        _outlets.append(self)
        threading.Thread(target=self._run, name="output", daemon=True).start()

    def as_text(self, encoding: str) -> TextIO:
        return io.TextIOWrapper(self, encoding, "backslashreplace", line_buffering=True)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def write(self, buffer: Any) -> int:
        data = bytes(buffer)
        with self._changed:
            if self._queued_bytes >= MAX_QUEUED_BYTES:
                self.dropped_lines += data.count(b"\n")
            else:
                self._queue.append(data)
                self._queued_bytes += len(data)
                self._changed.notify_all()
        return len(data)

    def drain(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue, timeout_s)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
            self._deliver(self._queue[0])
            with self._changed:
                self._queued_bytes -= len(self._queue.popleft())
                self._changed.notify_all()

    def _deliver(self, data: bytes) -> None:
        """Says when writing begins to fail, and what was lost once it has caught up."""
        try:
            self._prepare(len(data))
            if self._failing and self._within_line:  # A full disk cut the last line short.
                self._write_some(b"\n")
            while data:
                data = data[self._write_some(data) :]
        except OSError as error:
            with self._changed:
                self.dropped_lines += data.count(b"\n")
            if not self._failing:
                log.warning("cannot write to %s (%s), so its lines are dropped", self.name, error.strerror)
            self._failing = True
            return
        self._failing = False
        if len(self._queue) == 1 and (lost := self.dropped_lines - self._reported_lines):
            self._reported_lines += lost
            log.warning("%d line(s) for %s were dropped", lost, self.name)

    def _prepare(self, size: int) -> None:
        """Called in the thread before `size` bytes are written."""

    def _write_some(self, data: bytes) -> int:
        try:
            count = os.write(self._fd, data)
        except BlockingIOError:  # Whoever shares the pipe made it non-blocking.
            select.select([], [self._fd], [])
            return 0
        self._within_line = not data.endswith(b"\n", 0, count)
        return count


class RotatingFile(Outlet):
    def __init__(self, path: Path) -> None:
        """Raises `OSError` if the file cannot be opened."""
        self._path, self._stale = path, False
        super().__init__(str(path), self._open())

    def reopen(self) -> None:
        self._stale = True

    def _open(self) -> int:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)

    def _prepare(self, size: int) -> None:
        if not self._stale and os.fstat(self._fd).st_size + size > FILE_BYTES:
            names = [str(self._path), *(f"{self._path}.{age}" for age in range(1, OLD_FILES + 1))]
            for age in reversed(range(OLD_FILES)):
                with suppress(FileNotFoundError):
                    os.replace(names[age], names[age + 1])
            self._stale = True
        if self._stale:
            old, self._fd, self._stale = self._fd, self._open(), False
            os.close(old)


def shield_standard_streams() -> None:
    """From here on any `print` or traceback in this process goes through an outlet, a library's too."""
    out, err = sys.stdout, sys.stderr
    sys.stderr = Outlet("standard error", err.fileno()).as_text(err.encoding)
    if os.path.sameopenfile(out.fileno(), err.fileno()):  # One queue keeps their lines in order.
        sys.stdout = sys.stderr
    else:
        sys.stdout = Outlet("standard output", out.fileno()).as_text(out.encoding)
    for logger in logging.root.manager.loggerDict.values():  # Some libraries took the old stream at their import.
        for handler in getattr(logger, "handlers", []):
            if isinstance(handler, logging.StreamHandler) and handler.stream in (out, err):
                handler.setStream(sys.stdout if handler.stream is out else sys.stderr)


def dropped_lines() -> int:
    """Since this process began. A line that two destinations lost counts twice."""
    return sum(outlet.dropped_lines for outlet in _outlets)


def reopen_log_file() -> None:
    """For logrotate and its kind: the next line goes to a file at the log's path, made anew if need be."""
    for outlet in _outlets:
        if isinstance(outlet, RotatingFile):
            outlet.reopen()
            log.info("reopened %s", outlet.name)


@atexit.register
def drain() -> None:
    """Gives the last lines a moment to get out."""
    deadline = time.monotonic() + _DRAIN_S
    for outlet in _outlets:
        outlet.drain(deadline - time.monotonic())
