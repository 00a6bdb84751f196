"""How models write tool calls and reasoning. A new format of JSON calls is a new row."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ipc.errors import Refused

THINK_OPENING, THINK_CLOSING = "<think>", "</think>"


@dataclass(frozen=True)
class CallFormat:
    """A call is `{"name": ..., arguments_key: {...}}`, after an opening tag or bare. Bare calls must open the content.

    A row says how calls are written, by a grammar or into a prompt. A model's own are read in a list or out of one.
    """

    signs: tuple[str, ...]  # A chat template with one of these teaches the format.
    opening: str = ""
    closing: str = ""
    padding: str = ""  # inside the tags, and between calls
    arguments_key: str = "arguments"
    parallel: bool = True  # whether its templates take several calls in one message
    is_list: bool = False  # One opening tag comes before a JSON list of all the calls.
    may_be_bare: bool = False
    other_openings: tuple[str, ...] = ()  # that its models write too
    fillers: tuple[str, ...] = ()  # may come before a call, and mean nothing
    name_last: bool = False  # Where no grammar holds them, its models write the arguments first.
    arguments_tag: str = ""  # A call out of a list is its name, this tag and its arguments.
    id_tag: str = ""  # It may come between that name and that tag, with an id.

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening, *self.other_openings) if self.opening else ()

    @property
    def tags(self) -> list[str]:
        return [tag for tag in (*self.openings, self.closing, self.arguments_tag, self.id_tag) if tag]

    @property
    def is_json(self) -> bool:
        return self.is_list or not self.arguments_tag

    def head(self, name: str) -> str:
        """What a call in JSON has before its arguments."""
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def write(self, calls: Sequence[tuple[str, object]], *, held: bool) -> str:
        """Names and arguments, as a model writes them: under a grammar if `held`, and otherwise when it is free."""
        written = [self._call(name, json.dumps(arguments, ensure_ascii=False), held) for name, arguments in calls]
        if self.is_list:
            return f"{self.opening}[{', '.join(written)}]{self.closing}"
        if not self.opening:
            return "\n".join(written)
        return self.padding.join(f"{self.opening}{self.padding}{each}{self.padding}{self.closing}" for each in written)

    def _call(self, name: str, arguments: str, held: bool) -> str:
        if not self.is_json:
            return name + self.arguments_tag + arguments
        if self.name_last and not held:
            return f'{{"{self.arguments_key}": {arguments}, "name": {json.dumps(name)}}}'
        return f"{self.head(name)}{arguments}}}"


_MISTRAL = CallFormat(("[TOOL_CALLS]",), "[TOOL_CALLS]", is_list=True, arguments_tag="[ARGS]", id_tag="[CALL_ID]")
FORMATS = {  # The first whose sign a template has is chosen.
    "qwen": CallFormat(("<tool_call>",), "<tool_call>", "</tool_call>", "\n"),
    "mistral_v11": replace(_MISTRAL, signs=("[ARGS]",), is_list=False),
    "mistral": _MISTRAL,
    "llama3": CallFormat(
        ('"parameters"', "<|python_tag|>", "<|start_header_id|>"),
        arguments_key="parameters",
        parallel=False,
        may_be_bare=True,
        fillers=(";", "<|python_tag|>"),
    ),
    # Its template asks for <|tool_call|>, but Granite 3.1 writes <tool_call>.
    "granite": CallFormat(
        ("<|tool_call|>",),
        "<tool_call>",
        is_list=True,
        may_be_bare=True,
        other_openings=("<|tool_call|>",),
        name_last=True,
    ),
    "smollm2": CallFormat((), "<tool_call>", "</tool_call>", is_list=True, may_be_bare=True),
}
_ALIASES = {"hermes": "qwen", "llama3_json": "llama3"}  # vLLM's names
PLAIN_JSON = FORMATS["llama3"]  # forced on a model whose template teaches a format that is not known
TAUGHT = FORMATS["smollm2"]  # for a model whose template says nothing of tools


class Template(Protocol):
    source: str
    takes_tools: bool


def choose_format(flag: str | None, template: Template | None) -> CallFormat | None:
    """None if the template teaches a format that is not known."""
    source = template.source if template else ""
    signed = next((row for row in FORMATS.values() if any(sign in source for sign in row.signs)), None)
    if flag is None:
        return signed or (None if template and template.takes_tools else TAUGHT)
    if flag == "mistral" and signed is FORMATS["mistral_v11"]:  # vLLM has one name for both.
        return signed
    if (name := _ALIASES.get(flag, flag)) not in FORMATS:
        raise Refused(f"--tool-call-parser cannot be {flag!r}: use one of {', '.join(sorted([*FORMATS, *_ALIASES]))}.")
    return FORMATS[name]
