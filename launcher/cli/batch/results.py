"""The output, which is also the only record of how far a batch has come.

Results are appended as they arrive. Each one's id holds the number and the digest of the input's line that it answers.
"""

import fcntl
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ipc.errors import Refused
from launcher.cli.batch.requests import InputFile, InputLine

_ID = re.compile(r"batch_req_([0-9]{1,18})_([0-9a-f]+)")
_OPENING = b'{"id":"batch_req_'
_START_OVER = "To start over, delete it or name another --output-file."


class BatchStopped(Exception):
    """The rest of the lines cannot be run now, but a later run can take them."""


@dataclass(frozen=True)
class LineResult:
    custom_id: str | int | None
    response: dict[str, Any] | None  # status_code, request_id and body
    error: dict[str, str] | None  # code and message


class OutputFile:
    def __init__(self, path: Path, file: IO[bytes], source: InputFile) -> None:
        """Raises `Refused`, with the file untouched, unless all that it holds answers lines of this input."""
        self.path, self._file, self._source = path, file, source
        self.done = self.failed = 0
        self.first_error: str | None = None
        self._last_answered = 0
        # The digests of the earlier lines that lack a result. Those were open at the time, so they are few.
        self._gaps: dict[int, str] = {}
        lines = iter(source)
        if path.is_file():
            self._read_results(lines)
        self.total = self.done + len(self._gaps) + sum(1 for _ in lines)

    def unanswered(self) -> Iterator[InputLine]:
        return (line for line in self._source if line.number > self._last_answered or line.number in self._gaps)

    def write(self, line: InputLine, result: LineResult) -> None:
        record = {"id": f"batch_req_{line.number}_{line.digest}", **vars(result)}
        data = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise BatchStopped(f"Cannot write {self.path}: {error.strerror}.") from None
        self._count(result.error)

    def _count(self, error: Any) -> None:
        self.done += 1
        if error:
            self.failed += 1
            self.first_error = self.first_error or str(error.get("message") if isinstance(error, dict) else error)

    def _read_results(self, lines: Iterator[InputLine]) -> None:
        with self.path.open("rb") as file:
            for place, data in enumerate(file, 1):
                if not data.endswith(b"\n") and _is_torn(data):
                    self._file.truncate(file.tell() - len(data))
                elif data.strip():
                    self._match(place, data, lines)
                    if not data.endswith(b"\n"):
                        self._file.write(b"\n")
                        break

    def _match(self, place: int, data: bytes, lines: Iterator[InputLine]) -> None:
        parts = None
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            record = json.loads(data)
            parts = _ID.fullmatch(record["id"])
        if not parts:
            raise Refused(f"Line {place} of {self.path} is not a result of `paddock run-batch`. {_START_OVER}")
        number, digest = int(parts[1]), parts[2]
        while self._last_answered < number and (line := next(lines, None)):
            self._gaps[line.number], self._last_answered = line.digest, line.number
        if self._gaps.pop(number, None) != digest:
            raise Refused(
                f"{self.path} does not match {self._source.path}: its line {place} answers the input's line {number}, "
                f"which has changed, or is answered twice. To run that request again, delete line {place} of the "
                f"output. {_START_OVER.replace(' it ', ' the output ')}"
            )
        self._count(record.get("error"))


def _is_torn(last_line: bytes) -> bool:
    """Whether a write was cut short. After a loss of power, zeros may stand for what was not yet on the disk."""
    written = last_line.rstrip(b"\0")
    if written[: len(_OPENING)] != _OPENING[: len(written)]:
        return False
    try:
        json.loads(last_line)
    except (ValueError, RecursionError):
        return True
    return False


@contextmanager
def open_output(path: Path, source: InputFile) -> Iterator[OutputFile]:
    with ExitStack() as stack:
        try:
            if path.is_file() and path.samefile(source.path):
                raise Refused(f"{path} is both the input and the output: name another --output-file.")
            file = stack.enter_context(path.open("ab", buffering=0))
            if path.is_file():
                _lock(path, file)
            output = OutputFile(path, file, source)
        except OSError as error:
            raise Refused(f"Cannot write {path}: {error.strerror}.") from None
        yield output


def _lock(path: Path, file: IO[bytes]) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refused(f"Another batch is writing {path}: wait for it, or name another --output-file.") from None
    except OSError:
        pass  # Some network file systems have no locks.
