"""`paddock top`: the status, with a chart of the last minute, drawn anew each second."""

import os
import select
import signal
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, Group
from rich.live import Live
from rich.segment import SegmentLines
from rich.text import Text

from launcher.client import ClusterError
from launcher.monitor.figures import count, duration, sparkline
from launcher.monitor.tables import Json, event_table, exits, plain, print_status, spaced, summary, tables

_INTERVAL_S = 1.0
_CHARTS = {"tokens/s": ("tokens_per_s", count), "worst gap": ("longest_gap_s", duration)}
_CHART_MARGINS = 10 + 13  # columns for the label and the peak
_MOST_POINTS = 600
_SCROLLS = {b"j": 1, b"\x1b[B": 1, b" ": 10, b"\x1b[6~": 10, b"k": -1, b"\x1b[A": -1, b"\x1b[5~": -10}


class Screen:
    def __init__(self, fetch: Callable[[str], Json]) -> None:
        """`fetch` gets a path under /v1/cluster. Raises `ClusterError` if no cluster answers."""
        self._fetch = fetch
        self.snapshot = fetch("")
        self.scrolled = 0  # lines
        self._points: deque[Json] = deque(maxlen=_MOST_POINTS)
        self._trouble: str | None = None

    def poll(self) -> None:
        try:
            self.snapshot = self._fetch("")
            self._points += self._fetch(f"/history?after={self._points[-1]['time'] if self._points else 0}")["points"]
            self._trouble = None
        except ClusterError as error:
            self._trouble = str(error)

    def draw(self, console: Console) -> SegmentLines:
        """The newest event stays in sight, under a body that scrolls if it must."""
        snapshot, (width, height) = self.snapshot, console.size
        head = Group(summary(snapshot), *self._charts(width - _CHART_MARGINS))
        body = console.render_lines(spaced([head, *tables(snapshot), exits(snapshot, wrap=False)]))
        shown = min(len(snapshot["events"]), max(height - len(body) - 3, height // 12, 1))
        events = event_table(snapshot["events"][-shown:], wrap=False)
        below = console.render_lines(Group("", events)) if events else []
        room = max(height - len(below) - 1, 1)
        hidden = max(len(body) - room, 0)
        self.scrolled = min(max(self.scrolled, 0), hidden)
        lines = body[self.scrolled : self.scrolled + room] + below
        lines += console.render_lines(Text("")) * (height - 1 - len(lines))
        return SegmentLines(lines + console.render_lines(self._footer(hidden))[:1], new_lines=True)

    def _charts(self, width: int) -> Iterator[Text]:
        for label, (field, show) in _CHARTS.items():
            values = [point[field] for point in self._points][-max(width, 1) :]
            peak = max(filter(None, values), default=None)
            line = sparkline(values, peak or 1).rjust(width)
            yield Text.assemble((f"{label:10}", "dim"), (line, "cyan"), (f"  max {show(peak)}", "dim"))

    def _footer(self, hidden: int) -> Text:
        clock = time.strftime("%H:%M:%S", time.localtime(self.snapshot["time"]))
        if self._trouble:
            return plain(
                f" LOST THE LAUNCHER: this is how it was at {clock}. Trying again; q quits. ", "bold white on red"
            )
        return Text(f"{clock}   q quits" + (f"   ↑ ↓ scroll ({hidden} more lines)" if hidden else ""), "dim")


def watch(fetch: Callable[[str], Json]) -> None:
    screen, console = Screen(fetch), Console()
    if not (sys.stdout.isatty() and sys.stdin.isatty()):
        print_status(screen.snapshot)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The terminal must be put back.
    with (
        suppress(KeyboardInterrupt),
        _single_keys() as keys,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        due = 0.0
        while True:
            if time.monotonic() >= due:
                screen.poll()
                due = time.monotonic() + _INTERVAL_S
            live.update(screen.draw(console), refresh=True)
            if select.select([keys], [], [], max(due - time.monotonic(), 0))[0]:
                typed = os.read(keys, 1024)
                if not typed or b"q" in typed.lower():
                    return
                screen.scrolled += sum(typed.count(key) * lines for key, lines in _SCROLLS.items())


@contextmanager
def _single_keys() -> Iterator[int]:
    """The terminal's descriptor, which gives each key as it is pressed, and shows none."""
    fd = sys.stdin.fileno()
    before = termios.tcgetattr(fd)
    tty.setcbreak(fd)
    try:
        yield fd
    finally:
        termios.tcsetattr(fd, termios.TCSAFLUSH, before)
