"""The input: OpenAI's batch JSONL, read a line at a time."""

import hashlib
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from ipc.errors import Refused

_PADDING = " \t\n\ufeff\xa0\x1a"  # Joined files have byte order marks inside, and Windows' `copy` ends one with Ctrl-Z.
_ROUTE = re.compile(r"(/[\w-]+)+", re.ASCII)
_CONTROL_ROUTE = re.compile(r"/v1/cluster(/|$)", re.IGNORECASE)
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_STREAM_FIELDS = ("stream", "stream_options")  # A result holds the whole answer.


class BadLine(Exception):
    def __init__(self, code: str, problem: str, custom_id: str | int | None = None) -> None:
        super().__init__(problem)
        self.code, self.custom_id = code, custom_id


@dataclass(frozen=True)
class BatchRequest:
    custom_id: str | int
    path: str
    body: dict[str, Any]


@dataclass(frozen=True)
class InputLine:
    number: int  # as an editor counts
    text: str

    @property
    def digest(self) -> str:
        """It survives a change of the file's encoding or line ends."""
        return hashlib.blake2b(self.text.encode(errors="surrogatepass"), digest_size=8).hexdigest()

    def parse(self) -> BatchRequest:
        if _BAD_BYTE.search(self.text):
            raise BadLine("invalid_json_line", "it is not UTF-8: save the file in that encoding")
        try:
            fields = json.loads(self.text)
        except json.JSONDecodeError as error:
            raise BadLine("invalid_json_line", f"it is not JSON ({error.msg}: column {error.colno})") from None
        except (ValueError, RecursionError):
            raise BadLine("invalid_json_line", "it is nested too deeply, or has too long a number") from None
        if not isinstance(fields, dict):
            raise BadLine("invalid_json_line", "it must be a JSON object with custom_id, url and body")
        custom_id, url, body = (fields.get(name) for name in ("custom_id", "url", "body"))
        if isinstance(custom_id, bool) or not isinstance(custom_id, str | int):
            raise BadLine("invalid_custom_id", "it needs a custom_id, which is a string")
        if str(fields.get("method") or "POST").upper() != "POST":
            raise BadLine("invalid_method", "its method must be POST", custom_id)
        if not isinstance(url, str) or not _ROUTE.fullmatch(url):
            raise BadLine("invalid_url", "its url must be a path alone, such as /v1/chat/completions", custom_id)
        if _CONTROL_ROUTE.match(url):  # The owner's token would let a stranger's file stop the cluster.
            raise BadLine("invalid_url", "a batch may not control the cluster", custom_id)
        if not isinstance(body, dict):
            raise BadLine("invalid_body", "it needs a body, which is a JSON object", custom_id)
        return BatchRequest(custom_id, url, {name: body[name] for name in body if name not in _STREAM_FIELDS})


class InputFile:
    """Each iteration starts again from the top, and leaves out blank lines."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        file.seek(0)
        self._text = io.TextIOWrapper(file, json.detect_encoding(file.read(4)), "surrogateescape")
        first, second, *_ = [line.text for line in islice(self, 2)] + ["", ""]
        if "\0" in first:
            raise Refused(f"{path} is not text. If it is compressed, unpack it first.")
        if first == "[" or (first.startswith("[{") and not second):
            raise Refused(f"{path} is a JSON list, but each line must be one request: convert it with `jq -c '.[]'`.")
        if first == "{" and second.startswith('"'):
            raise Refused(f"{path} spreads a request over several lines: put each on one, as `jq -c .` does.")

    def __iter__(self) -> Iterator[InputLine]:
        try:
            self._text.seek(0)
            for number, line in enumerate(self._text, 1):
                if text := line.strip(_PADDING):
                    yield InputLine(number, text)
        except (OSError, UnicodeError) as error:
            raise Refused(f"Cannot read {self.path}: {getattr(error, 'strerror', error)}.") from None


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    with ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not file.seekable():  # It is read twice: to compare it with the results so far, and to send it.
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise Refused(f"Cannot read {path}: {error.strerror}.") from None
        yield InputFile(path, file)
