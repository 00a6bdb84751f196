"""Carries a child's log records to its launcher, as values."""

import logging
from collections.abc import Callable

from launcher.log.logbook import line_of
from launcher.protocol.events import Event, LogLine

log = logging.getLogger("launcher")


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[LogLine], object]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        line = line_of(record)
        self._send(LogLine(line["text"], record.levelno, request=line["request"] or "", reply=line.get("reply", "")))


def forward_log(send: Callable[[LogLine], object]) -> None:
    """Any thread may call `send`."""
    logging.basicConfig(handlers=[_Forwarder(send)], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    log.setLevel(logging.DEBUG)


def set_logs_prompts(logs_prompts: bool) -> None:
    logging.getLogger("launcher.prompts").setLevel(logging.INFO if logs_prompts else logging.WARNING)


def log_line(line: LogLine) -> None:
    extra = {"source": line.source, "request": line.request} | ({"reply": line.reply} if line.reply else {})
    log.log(line.level, "%s", line.text, extra=extra)


def log_event(event: Event) -> None:
    log.log(event.level, "%s%s", event.text, event.details, extra={"event": event.kind, "subject": event.subject})
