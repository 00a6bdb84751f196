"""A chat's messages, as clients send them and as templates take them."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from launcher.frontend.fields import Json, JsonObject, Text, plain_json, well_formed
from launcher.frontend.prompt.tool_fields import MAX_TOOLS, FunctionOrCustom

MAX_CONTENT_PARTS = 256


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": well_formed(content)}] if isinstance(content, str) else content


class ImageUrl(JsonObject):
    url: str


def _as_object(image: object) -> object:
    return {"url": image} if isinstance(image, str) else image


def _not_audio_or_file(kind: object) -> object:
    if kind in ("input_audio", "file"):
        raise ValueError(f"the model cannot read '{kind}' parts: send their content as text or as images")
    return kind


class ContentPart(JsonObject):
    type: Annotated[Literal["text", "refusal", "image_url"], BeforeValidator(_not_audio_or_file)]
    text: Text | None = None
    refusal: Text | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_as_object, json_schema_input_type=ImageUrl | str)] = None

    @model_validator(mode="after")
    def _has_its_value(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of this type has '{self.type}', and no other kind of content")
        return self

    def for_template(self) -> Json:
        return {"type": "image"} if self.image_url else {"type": "text", "text": self.text or self.refusal or ""}


Parts = Annotated[list[ContentPart], Field(max_length=MAX_CONTENT_PARTS, fail_fast=True)]


class CalledFunction(JsonObject):
    name: Text
    arguments: Text = ""

    def for_template(self) -> Json:
        """Templates take arguments as an object. Those of a call that was cut short stay text."""
        arguments: Any = self.arguments
        with suppress(ValueError, RecursionError):
            arguments = plain_json(json.loads(arguments or "{}"))
        return {"name": self.name, "arguments": arguments}


class CalledCustomTool(JsonObject):
    name: Text
    input: Text = ""

    def for_template(self) -> Json:
        return {"name": self.name, "arguments": {"input": self.input}}


class EarlierCall(FunctionOrCustom):
    id: Text = ""
    type: Literal["function", "custom"] = "function"
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    def for_template(self) -> Json:
        return {"id": self.id, "type": "function", "function": getattr(self, self.type).for_template()}


class Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Parts, BeforeValidator(_as_parts, json_schema_input_type=str | Parts)] = Field([])
    name: Text | None = None
    reasoning_content: Text | None = None
    refusal: Text | None = None
    tool_call_id: Text | None = None
    tool_calls: list[EarlierCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    function_call: CalledFunction | None = Field(None, description="The older form of one of `tool_calls`.")
    audio: Any = Field(None, description="Not supported.")

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.audio:
            raise ValueError("'audio' is not supported")
        if self.calls and self.role != "assistant":
            raise ValueError("only an assistant's message may have 'tool_calls' or 'function_call'")
        if self.calls and self.has_images:
            raise ValueError("a message with 'tool_calls' cannot have images")
        if not self.content and self.role not in ("assistant", "tool", "function"):
            raise ValueError("'content' is required")
        return self

    @property
    def has_images(self) -> bool:
        return any(part.image_url for part in self.content)

    @property
    def calls(self) -> list[EarlierCall]:
        """In the older form, a function's name is all that ties a call to its result."""
        older = self.function_call
        return (
            [*self.tool_calls, EarlierCall.model_construct(id=older.name, function=older)] if older else self.tool_calls
        )

    def for_template(self) -> Json:
        """Its content is a list of parts, which has only one unless there are images."""
        parts = [part.for_template() for part in self.content]
        if self.refusal:
            parts.append({"type": "text", "text": "\n" * bool(parts) + self.refusal})
        if not self.has_images:
            parts = [{"type": "text", "text": "".join(part["text"] for part in parts)}]
        message: Json = {"role": self.role, "content": parts}
        if self.role == "function":
            message |= {"role": "tool", "tool_call_id": self.name or ""}
        if self.calls:
            message["tool_calls"] = [call.for_template() for call in self.calls]
        return message | self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
