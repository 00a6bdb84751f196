"""Answers as a response and its events."""

import secrets
import time
from collections.abc import Mapping, Sequence

from launcher.frontend.dialects.blocks import Block, BlockFormatter, named_event
from launcher.frontend.dialects.exchange import call_digest, openai_error, to_json
from launcher.frontend.errors import ApiError
from launcher.frontend.fields import Json
from launcher.frontend.reply.choice import Usage
from launcher.frontend.spec import RequestSpec

# By the kind of block: the prefix of its item's id, the stem of its events' types, and the field that has its text.
_ITEMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "text": ("msg", "response.output_text", "text"),
    "call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_call": ("ctc", "response.custom_tool_call_input", "input"),
}
_STATUSES = {"open": "in_progress", "whole": "completed", "cut": "incomplete"}


class ResponseWriter:
    """The response around its items, and the numbers of its events. It needs no jobs, so a refusal can have one."""

    def __init__(self, model_name: str, repeated: str) -> None:
        """`repeated` is a JSON object of what the response repeats of its request."""
        self.id = f"resp_{secrets.token_hex(16)}"
        self.events_sent = 0
        head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model_name}
        self._head, self._repeated = to_json(head).removesuffix("}"), repeated

    def response(self, status: str, output: Sequence[Json] = (), **fields: object) -> str:
        state = {"status": status, "output": output, "error": None, "incomplete_details": None, "usage": None} | fields
        return f"{self._head},{to_json(state)[1:-1]},{self._repeated[1:]}"

    def event(self, kind: str, **fields: object) -> str:
        self.events_sent += 1
        return named_event(kind, sequence_number=self.events_sent - 1, **fields)

    def response_event(self, kind: str, response: str) -> str:
        return self.event(kind).removesuffix("}\n\n") + f',"response":{response}}}\n\n'

    def opening(self) -> str:
        """Only the first call gives any events."""
        if self.events_sent:
            return ""
        return self.response_event("response.created", self.response("in_progress")) + self.progress()

    def progress(self) -> str:
        return self.response_event("response.in_progress", self.response("in_progress"))

    def failure(self, error: ApiError, output: Sequence[Json] = ()) -> str:
        """Both kinds of event: OpenAI's clients raise at one that has `error`, and Codex reads `response.failed`."""
        cause = {"code": error.code or "server_error", "message": str(error)}
        events = self.opening() + self.event("error", **cause, param=error.param, **openai_error(error))
        return events + self.response_event("response.failed", self.response("failed", output, error=cause))


class ResponseFormatter(BlockFormatter):
    def __init__(self, writer: ResponseWriter, spec: RequestSpec, namespaced: Mapping[str, tuple[str, str]]) -> None:
        """`namespaced` has a tool's namespace and its name there, by the name that the model knows."""
        super().__init__()
        self.id = writer.id
        self._writer = writer
        self._spec = spec
        self._namespaced = namespaced
        self._call_ids: dict[int, str] = {}  # by block
        self._before_text = ""

    def opening(self, usage: Usage) -> str:
        return self._writer.opening()

    def keep_alive(self) -> str:
        """Codex times the silence between events, and does not count a comment line as an event."""
        return self._writer.opening() or self._writer.progress()

    def ending(self, usage: Usage) -> str:
        return self._writer.response_event(f"response.{self._status()}", self._reply(usage))

    def failure(self, error: ApiError) -> str:
        if self._blocks:
            self._blocks[-1].state = "cut"
        return self._writer.failure(error, list(map(self._item, self._blocks)))

    def _status(self) -> str:
        return "incomplete" if self._finish_reason == "length" else "completed"

    def _reply(self, usage: Usage) -> str:
        is_whole = self._status() == "completed"
        return self._writer.response(
            self._status(),
            list(map(self._item, self._blocks)),
            completed_at=int(time.time()) if is_whole else None,
            incomplete_details=None if is_whole else {"reason": "max_output_tokens"},
            usage={
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        )

    def _block_start(self, block: Block) -> str:
        if block.kind in ("call", "custom_call"):
            self._call_ids[block.index] = f"call_{call_digest(self._spec, 0, block.beginning.call)}"
        events = self._writer.event("response.output_item.added", output_index=block.index, item=self._item(block))
        if part := _content_part(block):
            events += self._writer.event("response.content_part.added", **self._place(block), part=part)
        event = named_event(f"{_ITEMS[block.kind][1]}.delta", **self._place(block), **_no_logprobs(block))
        self._before_text = event.removesuffix("}\n\n") + ',"delta":'
        return events

    def _text_event(self, text: str) -> str:
        number = self._writer.events_sent
        self._writer.events_sent = number + 1
        return f'{self._before_text}{to_json(text)},"sequence_number":{number}}}\n\n'

    def _block_end(self, block: Block) -> str:
        (_, stem, text_field), item, place = _ITEMS[block.kind], self._item(block), self._place(block)
        name = {"name": item["name"]} if block.kind == "call" else {}
        events = self._writer.event(f"{stem}.done", **place, **{text_field: block.text}, **name, **_no_logprobs(block))
        if part := _content_part(block):
            events += self._writer.event("response.content_part.done", **place, part=part)
        return events + self._writer.event("response.output_item.done", output_index=block.index, item=item)

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.index in self._call_ids else place | {"content_index": 0}

    def _item_id(self, block: Block) -> str:
        return f"{_ITEMS[block.kind][0]}_{self.id.removeprefix('resp_')}{block.index:04x}"

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": _STATUSES[block.state]}
        if part := _content_part(block):
            item["content"] = [] if block.state == "open" else [part]
            if block.kind == "reasoning":
                return {"type": "reasoning", **item, "summary": []}
            return {"type": "message", **item, "role": "assistant"}
        namespace, name = self._namespaced.get(block.beginning.text, ("", block.beginning.text))
        item |= {"call_id": self._call_ids[block.index], "name": name, _ITEMS[block.kind][2]: block.text}
        kind = "function_call" if block.kind == "call" else "custom_tool_call"
        return {"type": kind, **item} | ({"namespace": namespace} if namespace else {})


def _content_part(block: Block) -> Json | None:
    """A call has none."""
    if block.kind == "text":
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": block.text} if block.kind == "reasoning" else None


def _no_logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}
