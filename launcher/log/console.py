"""The launcher's log: progress on a terminal, lines of text or JSON anywhere else."""

import json
import logging
import sys
import time
from pathlib import Path

from ipc.errors import Refused
from launcher.log.logbook import Line, line_of
from launcher.log.output import RotatingFile, shield_standard_streams
from launcher.protocol.names import LAUNCHER

STAGES = ("download", "load", "profile", "pool", "ready")
log = logging.getLogger(__name__)


def printable(text: str) -> str:
    """Escape control characters, so that what a model or a child printed cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def stage(name: str, detail: str) -> None:
    log.info("[%d/%d] %s: %s", STAGES.index(name) + 1, len(STAGES), name, detail, extra={"stage": name})


def format_line(line: Line) -> str:
    clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line["time"]))
    return f"{clock},{int(line['time'] % 1 * 1000):03d} {line['level'].upper()} {_message(line)}"


def _message(line: Line) -> str:
    process = "" if line["process"] == LAUNCHER else f"[{line['process']}] "
    request = f"request {line['request']}: " if line["request"] else ""
    return printable(process + request + line["text"])


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return format_line(line_of(record))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(line_of(record))


class _TerminalHandler(logging.Handler):
    """Keeps a spinner for the current stage under the lines."""

    def __init__(self) -> None:
        from rich.console import Console  # A log that is not a terminal starts sooner without it.

        super().__init__()
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._spinner = self._console.status("", spinner="line" if self._console.options.ascii_only else "dots")

    def emit(self, record: logging.LogRecord) -> None:
        name = getattr(record, "stage", None)
        style = None
        if record.levelno >= logging.WARNING:
            style = "red" if record.levelno >= logging.ERROR else "yellow"
        text = f"{time.strftime('%H:%M:%S', time.localtime(record.created))} {_message(line_of(record))}"
        self._console.print(text, style="green" if name == STAGES[-1] else style)
        if name in STAGES[1:-1]:  # A download draws its own bars.
            self._spinner.update(
                " > ".join(f"[bold]{each}[/]" if each == name else f"[dim]{each}[/]" for each in STAGES)
            )
            self._spinner.start()
        elif name:
            self._spinner.stop()

    def close(self) -> None:
        self._spinner.stop()
        super().close()


def open_log(log_dir: str | None, log_format: str = "text") -> None:
    """Requests' paths are logged at DEBUG, which reaches the file and `paddock logs`, but not the console."""
    shield_standard_streams()
    console = _TerminalHandler() if sys.stderr.isatty() and log_format == "text" else logging.StreamHandler()
    console.setLevel(logging.INFO)
    handlers: list[logging.Handler] = [console]
    if log_dir:
        path = Path(log_dir).expanduser() / "paddock.log"
        try:
            handlers.append(logging.StreamHandler(RotatingFile(path).as_text("utf-8")))
        except OSError as error:
            raise Refused(f"Cannot write to --log-dir {log_dir} ({error.strerror}): name another folder.") from None
    for handler in handlers:
        handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=handlers)
    logging.captureWarnings(True)
    logging.getLogger("launcher").setLevel(logging.DEBUG)
