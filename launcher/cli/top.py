"""`paddock top`: the status, with a chart of the last minute, drawn anew each second."""

import os
import select
import shutil
import signal
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from launcher.cli.layout import LABEL_WIDTH, cut, spaced, styled
from launcher.cli.tables import Json, as_shown, clock, events, exits, print_status, summary, tables
from launcher.client.calls import ClusterError
from launcher.log.figures import count, duration, sparkline

_INTERVAL_S = 1.0
_CHARTS = {"tokens/s": ("tokens_per_s", count, "cyan"), "worst gap": ("longest_gap_s", duration, "magenta")}
_PEAK_WIDTH = 13
_MOST_POINTS = 600
# The alternate screen, no cursor, and no wrapping, which wide characters could cause.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_HOME, _ERASE_LINE = "\x1b[H", "\x1b[2K"
_SCROLLS = {b"j": 1, b"\x1b[B": 1, b" ": 10, b"\x1b[6~": 10, b"k": -1, b"\x1b[A": -1, b"\x1b[5~": -10}


class Screen:
    def __init__(self, fetch: Callable[[str], Json]) -> None:
        """`fetch` gets a path under /v1/cluster. Raises `ClusterError` if no cluster answers."""
        self._fetch = fetch
        self.snapshot = fetch("")
        self.scrolled = 0  # lines
        self._points: deque[Json] = deque(fetch("/history")["points"], _MOST_POINTS)
        self._trouble: str | None = None

    def poll(self) -> None:
        try:
            self.snapshot = self._fetch("")
            self._points += self._fetch(f"/history?after={self._points[-1]['time'] if self._points else 0}")["points"]
            self._trouble = None
        except ClusterError as error:
            self._trouble = f"REFUSED WITH {error.http_status}" if error.http_status else "NO ANSWER FROM THE LAUNCHER"

    def draw(self, width: int, height: int) -> list[str]:
        """The title and the newest events stay in sight, around a body that scrolls if it must."""
        snapshot = self.snapshot
        title, *head = summary(snapshot, width, 1)
        body = spaced([[*head, *self._charts(width)], exits(snapshot, width, 1), *tables(snapshot)])
        shown = max(height - len(body) - 4, height // 12, 1)
        below = ["", *events(snapshot["events"][-shown:], width, 1)]
        room = max(height - len(below) - 2, 0)
        hidden = max(len(body) - room, 0)
        self.scrolled = min(max(self.scrolled, 0), hidden)
        lines = [self._banner() or title, *body[self.scrolled : self.scrolled + room], *below, *[""] * height]
        footer = f"{clock(snapshot['time'])}  q quits" + (
            f"; the arrow keys show {hidden} more lines" if hidden else ""
        )
        return [cut(line, width) for line in (*lines[: height - 1], styled(footer, "dim"))]

    def _charts(self, width: int) -> Iterator[str]:
        room = max(width - LABEL_WIDTH - _PEAK_WIDTH, 1)
        points = list(self._points)[-room:]
        for label, (field, show, colour) in _CHARTS.items():
            values = [point[field] for point in points]
            peak = max(filter(None, values), default=None)
            bars = styled(sparkline(values, peak or 1).rjust(room), colour)
            yield styled(label.ljust(LABEL_WIDTH), "dim") + bars + styled(f"  max {show(peak)}", "dim")

    def _banner(self) -> str | None:
        if not self._trouble:
            return None
        return styled(f"{self._trouble} since {clock(self.snapshot['time'])}; trying again", "alarm")


def watch(fetch: Callable[[str], Json]) -> None:
    """With no terminal, it prints the status once."""
    screen, due = Screen(fetch), time.monotonic() + _INTERVAL_S
    if not (sys.stdout.isatty() and sys.stdin.isatty()):
        print_status(screen.snapshot)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The terminal must be put back.
    with suppress(KeyboardInterrupt), _terminal() as keys:
        while True:
            if time.monotonic() >= due:
                screen.poll()
                due = time.monotonic() + _INTERVAL_S
            lines = screen.draw(*shutil.get_terminal_size())
            print(as_shown(_HOME + "\n".join(_ERASE_LINE + line for line in lines)), end="", flush=True)
            if select.select([keys], [], [], max(due - time.monotonic(), 0))[0]:
                typed = os.read(keys, 1024)
                if not typed or b"q" in typed.lower():
                    return
                screen.scrolled += sum(typed.count(key) * step for key, step in _SCROLLS.items())


@contextmanager
def _terminal() -> Iterator[int]:
    """Yields a descriptor that gives each key as it is pressed."""
    fd = sys.stdin.fileno()
    before = termios.tcgetattr(fd)
    tty.setcbreak(fd)
    print(_ENTER, end="")
    try:
        yield fd
    finally:
        print(_LEAVE, end="", flush=True)
        termios.tcsetattr(fd, termios.TCSAFLUSH, before)
