"""The neutral request, into which every dialect turns its own JSON.

An error from below the dialects blames an attribute of these classes, such as `max_tokens` or `messages[2]`, and the
dialect renames that to its caller's field. An `origin` is already the name of the caller's field, so an error quotes it
as it is.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from launcher.frontend.fields import INT32_END, Json, JsonObject, plain_json
from launcher.frontend.prompt.grammar.texts import TextGrammar
from launcher.frontend.prompt.tool_fields import CustomTool, Function

Role = Literal["system", "developer", "user", "assistant", "tool"]
CallMode = Literal["none", "auto", "required"]


class SamplingFields(JsonObject):
    """The settings that a model's generation_config.json may give defaults for."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=INT32_END)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)


@dataclass(frozen=True)
class AnswerFormat:
    definition: Json | TextGrammar  # a JSON schema, or the grammar of another kind of text
    strict: bool = False
    origin: str = "response_format"


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to answer, whatever the prompt is made from."""

    model: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # those of `SamplingFields` that the caller set
    max_tokens: int | None = None
    clamps_max_tokens: bool = False  # More than the context has room for means all of that room, and is no error.
    n: int = 1
    seed: int | None = None
    stops: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    includes_stop: bool = False  # The text keeps the stop string or the token that ends it.
    min_tokens: int = 0
    bad_words: Sequence[str] = ()
    bad_words_token_ids: Sequence[int] = ()
    truncate_prompt_tokens: int | None = None  # how many of a prompt's last tokens are kept; -1 is as many as fit
    logit_bias: Mapping[str, Any] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives come with each token's
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    response_format: AnswerFormat | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = ""
    priority: int = 0
    stream: bool = False
    include_usage: bool = False
    return_token_ids: bool = False
    repeated_bytes: int = 0  # the size of what the dialect keeps of the request, to repeat it in the reply


@dataclass(frozen=True)
class Continuation:
    """Prompts that are continued as they are, with no template."""

    prompt: Sequence[str | list[Any]]  # each a text, or token ids that are yet to be checked
    options: Options
    echo: bool = False
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Image:
    url: str
    origin: str


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Any  # an object, or the text of a call that was cut short

    @classmethod
    def from_text(cls, call_id: str, name: str, arguments: str) -> "Call":
        with suppress(ValueError, RecursionError):
            return cls(call_id, name, plain_json(json.loads(arguments or "{}")))
        return cls(call_id, name, arguments)

    @classmethod
    def of_custom_tool(cls, call_id: str, name: str, text: str) -> "Call":
        return cls(call_id, name, {"input": text})

    def for_template(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass
class Message:
    role: Role
    origin: str
    content: list[str | Image] = field(default_factory=list)
    reasoning: str | None = None
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool's message answers
    name: str | None = None

    @property
    def images(self) -> list[Image]:
        return [part for part in self.content if isinstance(part, Image)]

    def for_template(self) -> Json:
        """Its content is a list of parts, which has only one unless there are images."""
        content = self.content if self.images else ["".join(map(str, self.content))]
        parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in content]
        optional = {
            "tool_calls": [call.for_template() for call in self.calls] or None,
            "name": self.name,
            "reasoning_content": self.reasoning,
            "tool_call_id": self.call_id,
        }
        return {"role": self.role, "content": parts} | {key: each for key, each in optional.items() if each is not None}


@dataclass(frozen=True)
class Tool:
    definition: Function | CustomTool
    origin: str  # of its schema or format

    @property
    def name(self) -> str:
        return self.definition.name

    def as_function(self) -> Function:
        return self.definition if isinstance(self.definition, Function) else self.definition.as_function()


@dataclass(frozen=True)
class ToolChoice:
    mode: CallMode = "auto"
    names: frozenset[str] | None = None  # of the tools that may be called, if not all may
    parallel: bool = True


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    options: Options
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    thinking: bool | None = None  # None leaves it to `reasoning_effort`, and then to the template.
    reasoning_effort: str | None = None
    verbosity: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # The answer is the rest of the last message.
    add_special_tokens: bool = False  # The template writes them itself.
    chat_template_kwargs: Json = field(default_factory=dict)
    mm_processor_kwargs: Json = field(default_factory=dict)
