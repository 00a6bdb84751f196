"""How models write tool calls and reasoning. A new format of JSON calls is a new row."""

import json
from dataclasses import dataclass

from ipc.errors import Refused

THINK_OPENING, THINK_CLOSING = "<think>", "</think>"


@dataclass(frozen=True)
class CallFormat:
    """A call is `{"name": ..., arguments_key: {...}}`, between two tags or bare. Bare calls must open the content."""

    signs: tuple[str, ...]  # A chat template with one of these teaches the format.
    opening: str
    closing: str
    arguments_key: str
    fillers: tuple[str, ...]  # may come before a call, and mean nothing
    parallel: bool  # whether its templates take several calls in one message
    is_list: bool = False  # One opening tag comes before a JSON list of all the calls.
    other_openings: tuple[str, ...] = ()  # that its models write too

    def head(self, name: str) -> str:
        """What a call has before its arguments, inside its tags."""
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '


FORMATS = {
    "qwen": CallFormat(("<tool_call>",), "<tool_call>", "</tool_call>", "arguments", (), True),
    "llama3": CallFormat(
        ('"parameters"', "<|python_tag|>", "<|start_header_id|>"), "", "", "parameters", (";", "<|python_tag|>"), False
    ),
    "granite": CallFormat(("<|tool_call|>",), "<|tool_call|>", "", "arguments", (), True, True, ("<tool_call>",)),
}
PLAIN_JSON = FORMATS["llama3"]  # for a model that was taught no format


def choose_format(flag: str | None, template_source: str) -> CallFormat | None:
    if flag is None:
        return next((row for row in FORMATS.values() if any(sign in template_source for sign in row.signs)), None)
    if flag not in FORMATS:
        raise Refused(
            f"--tool-call-parser cannot be {flag!r}: use {' or '.join(FORMATS)}. qwen is also Hermes' format."
        )
    return FORMATS[flag]
