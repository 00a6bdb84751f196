"""Answers as a message and its events, and errors in Anthropic's form."""

import hashlib
import json
import secrets
from contextlib import suppress

from launcher.frontend.dialects.blocks import Block, BlockFormatter, named_event
from launcher.frontend.dialects.exchange import call_digest, to_json
from launcher.frontend.errors import ApiError
from launcher.frontend.fields import Json, plain_json
from launcher.frontend.reply.choice import Usage
from launcher.frontend.spec import RequestSpec

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# By the kind of block: the type of its deltas, and the field that has their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_error(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class MessageFormatter(BlockFormatter):
    def __init__(self, model_name: str, spec: RequestSpec, max_tokens: int | None) -> None:
        """`max_tokens` is what the request asked for, which the context may have had no room for."""
        super().__init__()
        self.id = f"msg_{secrets.token_hex(16)}"
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model_name}
        self._spec = spec
        self._max_tokens = max_tokens
        self._before_text = ""

    def opening(self, usage: Usage) -> str:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return named_event(
            "message_start", message=self._head | empty | {"usage": _usage(usage) | {"output_tokens": 0}}
        )

    def keep_alive(self) -> str:
        return named_event("ping")

    def ending(self, usage: Usage) -> str:
        return named_event("message_delta", delta=self._stop(), usage=_usage(usage)) + named_event("message_stop")

    def failure(self, error: ApiError) -> str:
        return named_event("error", error=anthropic_error(error)["error"])

    def _reply(self, usage: Usage) -> str:
        content = list(map(self._content, self._blocks))
        return to_json({**self._head, "content": content, **self._stop(), "usage": _usage(usage)})

    def _stop(self) -> Json:
        if self._finish_reason == "length":
            had_room = self._spec.jobs[0].max_tokens == self._max_tokens
            reason = "max_tokens" if had_room else "model_context_window_exceeded"
        elif self._finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if self._stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self._stop_string if reason == "stop_sequence" else None}

    def _block_start(self, block: Block) -> str:
        kind, text_field = _DELTAS[block.kind]
        event = named_event("content_block_delta", index=block.index, delta={"type": kind, text_field: ""})
        self._before_text = event.removesuffix('""}}\n\n')
        return named_event("content_block_start", index=block.index, content_block=self._content(block))

    def _text_event(self, text: str) -> str:
        return f"{self._before_text}{to_json(text)}}}}}\n\n"

    def _block_end(self, block: Block) -> str:
        stop = named_event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        signing = {"type": "signature_delta", "signature": _signature(block)}
        return named_event("content_block_delta", index=block.index, delta=signing) + stop

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
        call_id = f"toolu_{call_digest(self._spec, 0, block.beginning.call)}"
        return {"type": "tool_use", "id": call_id, "name": block.beginning.text, "input": _input(block.text)}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
    }


def _signature(block: Block) -> str:
    """Paddock never checks a signature, but some clients do not send back thinking that has none."""
    return "" if block.state == "open" else hashlib.sha256(block.text.encode()).hexdigest()


def _input(arguments: str) -> Json:
    """The API demands an object, even for a call that was cut short."""
    with suppress(ValueError, RecursionError):
        return plain_json(json.loads(arguments, strict=False))
    return {}
