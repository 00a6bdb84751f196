"""An HTTP client that costs little for each line, since it may share its cores with the server that it measures."""

import asyncio
import json
import os
import resource
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

import anyio
import httptools

from ipc.errors import Refused
from launcher.client.calls import ClusterError, advice_on
from launcher.client.owner import token_for

_MAX_LINE_BYTES = 16 << 20
_MAX_REFUSAL_BYTES = 4096
_CONNECT_TIMEOUT_S = 10


class RequestFailed(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RequestTimedOut(RequestFailed):
    pass


@dataclass(frozen=True)
class WholeReply:
    status: int
    headers: dict[str, str]  # by their names in lower case
    body: bytes


def error_text(error: object) -> str:
    """Servers nest their message in several ways."""
    if isinstance(error, dict):
        return error_text(error.get("error") or error.get("message") or error.get("detail") or json.dumps(error))
    return " ".join(str(error).split())[:300]


class Endpoint:
    def __init__(self, url: str, key: str | None = None, timeout_s: float = 600) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
                raise ValueError("it must be http://HOST:PORT or https://HOST:PORT")
            self.host, self.port = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise Refused(f"--url cannot be used: {error}.") from None
        if key and not key.isprintable():
            raise Refused("The API key holds a line break or another control character: remove it.")
        self.url, self.key, self._timeout_s = url, key, timeout_s
        self._authority, self._prefix = parts.netloc, quote(parts.path.rstrip("/").removesuffix("/v1"), "/%")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None  # too slow for each request

    def prepare(self) -> None:
        """Call it before a run of many requests. On a cluster's own host, its owner then needs no key."""
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each open request is a socket.
        try:
            with socket.create_connection((self.host, self.port), _CONNECT_TIMEOUT_S) as connection:
                self.key = token_for(connection) or self.key
                if self._tls:
                    self._tls.wrap_socket(connection, server_hostname=self.host).close()
        except (OSError, UnicodeError) as error:
            raise self.no_answer(error) from None

    def no_answer(self, error: Exception) -> ClusterError:
        cause, advice = getattr(error, "strerror", None) or error, advice_on(self.url, error.__cause__ or error)
        return ClusterError(f"No server answers at {self.url} ({cause}): {advice}.")

    async def request(self, path: str, body: dict[str, Any] | None, on_line: Callable[[bytes], None]) -> None:
        """GET, or POST if there is a body. `on_line` gets each line of the reply, and may raise `RequestFailed`."""
        await self._exchange(path, body, _LineReader(on_line), self._timeout_s)

    async def fetch(self, path: str, body: dict[str, Any] | None, timeout_s: float) -> WholeReply:
        """As `request`, but it gives the whole reply, whatever its status."""
        await self._exchange(path, body, reader := _WholeReader(), timeout_s)
        return WholeReply(reader.status, reader.headers, bytes(reader.body))

    async def _exchange(self, path: str, body: dict[str, Any] | None, reply: "_Reader", timeout_s: float) -> None:
        loop = asyncio.get_running_loop()
        try:
            with anyio.fail_after(timeout_s):
                transport, _ = await loop.create_connection(lambda: reply, self.host, self.port, ssl=self._tls)
                try:
                    transport.write(self._encode(path, body))
                    await reply.finished
                finally:
                    transport.abort()
        except TimeoutError:
            raise RequestTimedOut(f"no complete answer within {timeout_s:g} s") from None
        except (OSError, UnicodeError) as error:
            cause = os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else str(error)
            raise RequestFailed(cause) from error

    def _encode(self, path: str, body: dict[str, Any] | None) -> bytes:
        content = b"" if body is None else json.dumps(body).encode()
        head = [
            f"{'GET' if body is None else 'POST'} {self._prefix}{path} HTTP/1.1",
            f"Host: {self._authority}",
            "Connection: close",
            "Content-Type: application/json",
            f"Content-Length: {len(content)}",
            *([f"Authorization: Bearer {self.key}"] if self.key else []),
        ]
        return "\r\n".join([*head, "", ""]).encode(errors="surrogateescape") + content


class _Reader(asyncio.Protocol):
    """asyncio and the parser call these methods."""

    def __init__(self) -> None:
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.status = 0
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self._finish(error.__context__)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._finish(RequestFailed("the reply is not HTTP"))

    def connection_lost(self, error: Exception | None) -> None:
        """This is how a reply with no stated length ends."""
        self._finish(None if self.status else ConnectionResetError("the connection was closed with no reply"))
        del self._parser  # It refers back to this, which would keep the reply's bytes until a collection.

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        self._finish(None)

    def _conclude(self) -> None:
        """Called at the reply's end. It may raise `RequestFailed`."""

    def _finish(self, error: BaseException | None) -> None:
        if self.finished.done():
            return
        try:
            if error:
                raise error
            self._conclude()
            self.finished.set_result(None)
        except Exception as failure:
            self.finished.set_exception(failure)


class _LineReader(_Reader):
    """Whoever gets the lines can tell whether they are all."""

    def __init__(self, on_line: Callable[[bytes], None]) -> None:
        super().__init__()
        self._on_line, self._unread = on_line, b""

    def on_body(self, data: bytes) -> None:
        if self.status != 200:
            self._unread = (self._unread + data)[:_MAX_REFUSAL_BYTES]
            return
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._on_line(line)
        if len(self._unread) > _MAX_LINE_BYTES:
            raise RequestFailed(f"a line of the reply is longer than {_MAX_LINE_BYTES >> 20} MiB")

    def _conclude(self) -> None:
        if self.status == 200:
            self._on_line(self._unread)
            return
        try:
            reason = json.loads(self._unread)
        except ValueError:
            reason = self._unread.decode(errors="replace")
        raise RequestFailed(f"HTTP {self.status}: {error_text(reason)}", self.status)


class _WholeReader(_Reader):
    def __init__(self) -> None:
        super().__init__()
        self.headers: dict[str, str] = {}
        self.body = bytearray()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_body(self, data: bytes) -> None:
        self.body += data

    def connection_lost(self, error: Exception | None) -> None:
        if error or self.headers.keys() & {"content-length", "transfer-encoding"}:
            self._finish(RequestFailed("the connection was closed before the reply's end"))
        super().connection_lost(error)
