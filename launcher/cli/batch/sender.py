"""Gets one line's result, and tells a fault of the line from one of the cluster."""

import asyncio
import json
import random
import time
from contextlib import suppress
from typing import Any

from launcher.cli.batch.requests import BadLine, BatchRequest, InputLine
from launcher.cli.batch.results import BatchStopped, LineResult
from launcher.cli.endpoint import Endpoint, RequestFailed, RequestTimedOut, WholeReply, error_text

_UNAVAILABLE = (502, 503, 504)  # The first and the last come from a proxy.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8.0
LOOK_TIMEOUT_S = 10.0


class Sender:
    def __init__(self, endpoint: Endpoint, timeout_s: float, retry_timeout_s: float) -> None:
        self.endpoint, self._timeout_s, self._retry_timeout_s = endpoint, timeout_s, retry_timeout_s

    async def result_of(self, line: InputLine) -> LineResult:
        """Raises `BatchStopped` if the cluster is at fault, so that the line keeps its chance in a later run."""
        try:
            request = line.parse()
        except BadLine as bad:
            return LineResult(bad.custom_id, None, _error(line, bad.code, f"{bad}."))
        reply = await self._send(request)
        if isinstance(reply, RequestFailed):
            code = "request_timeout" if isinstance(reply, RequestTimedOut) else "connection_error"
            return LineResult(request.custom_id, None, _error(line, code, f"{reply}."))
        body, error = _read_body(reply), None
        if reply.status != 200:
            error = _error(line, _error_code(body) or f"http_{reply.status}", error_text(body))
        elif isinstance(body, str):
            error = _error(line, "invalid_response", "the reply is not JSON.")
        response = {"status_code": reply.status, "request_id": reply.headers.get("x-request-id"), "body": body}
        return LineResult(request.custom_id, response, error)

    async def _send(self, request: BatchRequest) -> WholeReply | RequestFailed:
        deadline, pause_s = time.monotonic() + self._timeout_s, _FIRST_PAUSE_S
        down_since: float | None = None
        while True:
            reply: WholeReply | RequestFailed
            try:
                reply = await self.endpoint.fetch(request.path, request.body, self._timeout_s)
            except RequestFailed as failure:
                reply = failure
            now, wait_s = time.monotonic(), pause_s
            if reply.status == 401:
                raise BatchStopped(f"The cluster at {self.endpoint.url} wants a valid key: set PADDOCK_API_KEY.")
            if isinstance(reply, WholeReply) and reply.status == 429:
                down_since, wait_s = None, max(pause_s, _retry_after_s(reply))
                if now + wait_s > deadline:
                    return reply
            elif reply.status is None or reply.status in _UNAVAILABLE:
                down_since = down_since or now
                if isinstance(reply, RequestTimedOut) or now - down_since >= self._retry_timeout_s:
                    await self._require_health()
                    return reply
            else:
                return reply
            await asyncio.sleep(wait_s * random.uniform(1, 1.5))  # or all that were refused together come back together
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _require_health(self) -> None:
        try:
            reply = await self.endpoint.fetch("/health", None, LOOK_TIMEOUT_S)
        except RequestFailed as failure:
            raise BatchStopped(f"The cluster at {self.endpoint.url} no longer answers ({failure}).") from None
        if reply.status != 200:
            cause = error_text(_read_body(reply)).rstrip(".")
            raise BatchStopped(f"The cluster at {self.endpoint.url} cannot serve ({cause}).")


def _error(line: InputLine, code: str, message: str) -> dict[str, str]:
    return {"code": code, "message": f"Line {line.number}: {message}"}


def _read_body(reply: WholeReply) -> Any:
    try:
        return json.loads(reply.body)
    except ValueError:
        return reply.body.decode(errors="replace")


def _error_code(body: Any) -> str | None:
    with suppress(LookupError, TypeError, AttributeError):
        return str(body["error"].get("code") or body["error"]["type"])
    return None


def _retry_after_s(reply: WholeReply) -> float:
    seconds = reply.headers.get("retry-after", "")
    return float(seconds) if seconds.isdecimal() else 0
