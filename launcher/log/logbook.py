"""The newest log lines of each process, for the routes that show them."""

import heapq
import itertools
import json
import logging
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from launcher.protocol.names import LAUNCHER

MAX_LINES = 2000  # of each process, so that a talkative one cannot push out a dead one's last words
MAX_REQUEST_LINES = 20_000
MAX_LINES_PER_READ = 10_000
MAX_PROCESSES = 256
MAX_CHARACTERS = 4096  # of a line
_PACKED_LINES = 50

Line = dict[str, Any]  # time, level, process, request and text; an event's has event and subject, and some a reply
_FORMATTER = logging.Formatter()  # It appends a record's traceback to its message.


def line_of(record: logging.LogRecord) -> Line:
    """A record's `extra` may name its process and its request."""
    extra = vars(record)
    line = {
        "time": round(record.created, 3),
        "level": record.levelname.lower(),
        "process": extra.get("source") or LAUNCHER,
        "request": extra.get("request") or None,
        "text": _FORMATTER.format(record),
    }
    return line | {name: extra[name] for name in ("event", "subject", "reply") if name in extra}


class _PackedLines:
    """At least the newest `most` lines, kept in compressed packs.

    As objects, they would lie scattered in the memory that large requests have freed, and each keep a page of it.
    """

    def __init__(self, most: int) -> None:
        self._packs: deque[bytes] = deque(maxlen=most // _PACKED_LINES)
        self._newest: list[Line] = []

    def append(self, line: Line) -> None:
        self._newest.append(line)
        if len(self._newest) == _PACKED_LINES:
            self._packs.append(zlib.compress(json.dumps(self._newest).encode(), level=1))
            self._newest = []

    def __reversed__(self) -> Iterator[Line]:
        yield from reversed(self._newest)
        for pack in reversed(self._packs):
            yield from reversed(json.loads(zlib.decompress(pack)))


class Logbook(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.cursor = 0  # the id of the newest line
        self._request_lines = _PackedLines(MAX_REQUEST_LINES)
        self._lines: dict[str, _PackedLines] = {}  # by process, the one that has been silent longest first

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._keep(record)
        except Exception:  # as in every handler: a faulty log call must not end its caller
            self.handleError(record)

    def _keep(self, record: logging.LogRecord) -> None:
        self.cursor += 1
        line: Line = {"id": self.cursor, **line_of(record)}
        line["text"] = shorten(line["text"])
        if line["request"]:
            self._request_lines.append(line)
        else:
            self._lines_of(line.get("subject") or line["process"]).append(line)

    def _lines_of(self, process: str) -> _PackedLines:
        lines = self._lines[process] = self._lines.pop(process, _PackedLines(MAX_LINES))
        if len(self._lines) > MAX_PROCESSES:
            del self._lines[next(iter(self._lines))]
        return lines

    # Other threads log too, so reading takes the handler's lock.

    def read(
        self, name: str | None, request: str | None, after: int, limit: int, with_requests: bool = True
    ) -> tuple[list[Line], int]:
        """The newest matching lines, oldest first, and the `after` that asks for those that follow.

        `request` is a request's id, or its reply's.
        """
        assert self.lock
        with self.lock:
            if request:
                replies = (each for each in reversed(self._request_lines) if each.get("reply") == request)
                request = next((each["request"] for each in replies), request)
            queues = [reversed(lines) for key, lines in self._lines.items() if not request and _may_concern(key, name)]
            if with_requests:
                queues.append(reversed(self._request_lines))
            merged = heapq.merge(*queues, key=lambda line: -line["id"])
            new = itertools.takewhile(lambda line: line["id"] > after, merged)
            wanted = (
                each for each in new if request in (None, each["request"]) and (not name or _concerns(each, name))
            )
            return list(itertools.islice(wanted, limit))[::-1], self.cursor

    def knows(self, name: str) -> bool:
        return any(_is_within(process, name) for process in list(self._lines))


def _may_concern(key: str, name: str | None) -> bool:
    """Whether the lines that are kept under this key are worth unpacking. The launcher has events under every key."""
    return not name or name == LAUNCHER or _is_within(key, name) or _is_within(name, key)


def _concerns(line: Line, name: str) -> bool:
    """An event belongs to the launcher, which tells of it, and to its subject, which may be a whole replica."""
    subject = line.get("subject") or line["process"]
    return _is_within(line["process"], name) or _is_within(subject, name) or _is_within(name, subject)


def _is_within(process: str, name: str) -> bool:
    return process == name or process.startswith(f"{name}.")


def shorten(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}... ({len(text)} characters)"
