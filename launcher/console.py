"""The launcher's log: progress on a terminal, plain lines anywhere else."""

import logging
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ipc.errors import Refused

STAGES = ("download", "load", "profile", "pool", "ready")
log = logging.getLogger(__name__)


def printable(text: str) -> str:
    """Escape control characters, so that what a model or a child printed cannot drive the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def stage(name: str, detail: str) -> None:
    log.info("[%d/%d] %s: %s", STAGES.index(name) + 1, len(STAGES), name, detail, extra={"stage": name})


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _TerminalHandler(logging.Handler):
    """Keeps a spinner for the current stage under the lines."""

    def __init__(self) -> None:
        from rich.console import Console  # A log that is not a terminal starts sooner without it.

        super().__init__()
        self.setFormatter(_Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._spinner = self._console.status("")

    def emit(self, record: logging.LogRecord) -> None:
        name = getattr(record, "stage", None)
        style = "red" if record.levelno >= logging.ERROR else "yellow" if record.levelno >= logging.WARNING else None
        self._console.print(self.format(record), style="green" if name == STAGES[-1] else style)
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


def open_log(log_dir: str | None) -> None:
    plain: list[logging.Handler] = [] if sys.stderr.isatty() else [logging.StreamHandler()]
    if log_dir:
        path = Path(log_dir).expanduser() / "paddock.log"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            plain.append(RotatingFileHandler(path, maxBytes=16 << 20, backupCount=3, encoding="utf-8"))
        except OSError as error:
            raise Refused(f"Cannot write to --log-dir {log_dir} ({error.strerror}): name another folder.") from None
    for handler in plain:
        handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=plain + ([_TerminalHandler()] if sys.stderr.isatty() else []))
    logging.getLogger("launcher").setLevel(logging.INFO)
