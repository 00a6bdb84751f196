"""SIGHUP has two senders: a tool that has changed a file, and a terminal that is closing."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from launcher.log.output import reopen_log_file

_LOOK_INTERVAL_S = 0.25
_LOOKS_APART = 20  # between the signal and the terminal's end, which come in either order

log = logging.getLogger(__name__)


@dataclass
class _Held:
    """What was seen before there was an event loop."""

    terminals: set[int | str] = field(default_factory=set)
    signalled: bool = False


_held = _Held()


def hold_hangups() -> None:
    """Call it first of all. It keeps a SIGHUP for `Hangups`, since until then one would end the process."""

    def keep(*_: object) -> None:
        _held.signalled = True

    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        _held.terminals = _terminals()
        signal.signal(signal.SIGHUP, keep)


class Hangups:
    """Reopens the log file and calls `reload` at each SIGHUP, and calls `stop` once if one comes as the terminal goes.

    A process that was meant to outlive its terminal, by `nohup` or `disown`, is not stopped by a later rotation.
    """

    def __init__(self, stop: Callable[[], None], reload: Callable[[], None] = lambda: None) -> None:
        self._stop, self._reload, self._loop = stop, reload, asyncio.get_running_loop()
        is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._terminals = set() if is_ignored else _held.terminals | _terminals()
        self._looks_since_signal = _LOOKS_APART
        self._looks_since_loss = 0
        self._loop.add_signal_handler(signal.SIGHUP, self._on_signal)
        if _held.signalled:
            self._on_signal()
        if self._terminals:
            self._look()

    def _on_signal(self) -> None:
        log.info("received SIGHUP")
        reopen_log_file()
        self._reload()
        self._looks_since_signal = 0

    def _look(self) -> None:
        """It counts looks and not seconds, since the process may have been suspended."""
        if not self._terminals <= _terminals():
            if self._looks_since_signal < _LOOKS_APART:
                log.warning("the terminal has gone, so this is a stop")
                self._stop()
                return
            self._looks_since_loss += 1
        self._looks_since_signal += 1
        if self._looks_since_loss < _LOOKS_APART:
            self._loop.call_later(_LOOK_INTERVAL_S, self._look)


def _terminals() -> set[int | str]:
    """This process's ways to a live terminal: its standard streams, and its controlling terminal."""
    ways: set[int | str] = {fd for fd in range(3) if os.isatty(fd)}
    with suppress(OSError):
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
        ways.add(os.ctermid())
    return ways
