"""One streamed completion, and when each of its parts came."""

import json
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from launcher.cli.endpoint import Endpoint, RequestFailed, error_text

_DEFAULTS = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}


@dataclass
class Stream:
    """Times are `time.perf_counter()`'s. The counts are the server's own, or None if it gives none."""

    sent: float = 0.0
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # if `return_token_ids` was asked for
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    is_whole: bool = False
    error: str | None = None

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    async def run(self, endpoint: Endpoint, fields: dict[str, Any]) -> None:
        """A field that is None is left out. A failure is kept in `error`."""
        body = {name: value for name, value in (_DEFAULTS | fields).items() if value is not None} | {"stream": True}
        self.sent = time.perf_counter()
        try:
            await endpoint.request(
                "/v1/chat/completions" if "messages" in body else "/v1/completions", body, self._read
            )
            if not self.is_whole or not self.arrivals:
                raise RequestFailed("the stream was cut" if self.arrivals else "the reply holds no stream of tokens")
        except RequestFailed as error:
            self.error = str(error)
        self.ended = time.perf_counter()

    def _read(self, line: bytes) -> None:
        if not line.startswith(b"data:"):
            return
        data = line[5:].strip()
        if data == b"[DONE]":
            self.is_whole = True
            return
        try:
            self._add(json.loads(data.decode(errors="replace")))
        except (ValueError, TypeError, AttributeError):
            raise RequestFailed("the stream holds a line that is no completion chunk") from None

    def _add(self, chunk: dict[str, Any]) -> None:
        if chunk.get("error"):
            raise RequestFailed(error_text(chunk))
        if usage := chunk.get("usage"):
            self.prompt_tokens = int(usage.get("prompt_tokens") or 0)
            self.output_tokens = int(usage.get("completion_tokens") or 0)
            self.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        for choice in chunk.get("choices") or ():
            delta, is_last = choice.get("delta") or {}, bool(choice.get("finish_reason"))
            has_content = choice.get("text") or any(value for name, value in delta.items() if name != "role")
            # A token can be part of a character, with no text yet. But a chunk that only opens or closes is no token.
            only_opens = not is_last and bool(delta.get("role"))
            only_closes = is_last and bool(self.arrivals)
            if has_content or not (only_opens or only_closes):
                self.arrivals.append(time.perf_counter())
            self.tokens += choice.get("token_ids") or ()
            if is_last:
                self.is_whole = True
