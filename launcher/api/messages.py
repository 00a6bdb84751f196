"""A chat's messages, as clients send them and as templates take them."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from launcher.api.fields import Json, JsonObject, Text, plain_json, well_formed
from launcher.api.tool_fields import MAX_TOOLS

MAX_CONTENT_PARTS = 256


def as_parts(content: object) -> object:
    return [{"type": "text", "text": well_formed(content)}] if isinstance(content, str) else content


class ImageUrl(JsonObject):
    url: str


def _as_object(image: object) -> object:
    return {"url": image} if isinstance(image, str) else image


class ContentPart(JsonObject):
    type: Literal["text", "image_url"]
    text: Text | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_as_object, json_schema_input_type=ImageUrl | str)] = None

    @model_validator(mode="after")
    def _has_its_value(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of this type has '{self.type}', and no other kind of content")
        return self


Parts = Annotated[list[ContentPart], Field(max_length=MAX_CONTENT_PARTS, fail_fast=True)]


class CalledFunction(JsonObject):
    name: Text
    arguments: Text = ""


class EarlierCall(JsonObject):
    id: Text = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> Json:
        """Templates take arguments as an object. Those of a call that was cut short stay text."""
        arguments: Any = self.function.arguments
        with suppress(ValueError, RecursionError):
            arguments = plain_json(json.loads(arguments or "{}"))
        return {"id": self.id, "type": self.type, "function": {"name": self.function.name, "arguments": arguments}}


class Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Parts, BeforeValidator(as_parts, json_schema_input_type=str | Parts)] = Field([])
    name: Text | None = None
    reasoning_content: Text | None = None
    tool_call_id: Text | None = None
    tool_calls: list[EarlierCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    function_call: Any = Field(None, description="Not supported.")
    audio: Any = Field(None, description="Not supported.")

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        for name in ("function_call", "audio"):
            if getattr(self, name):
                raise ValueError(f"'{name}' is not supported")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message may have 'tool_calls'")
        if self.tool_calls and self.has_images:
            raise ValueError("a message with 'tool_calls' cannot have images")
        if not self.content and self.role not in ("assistant", "tool"):
            raise ValueError("'content' is required")
        return self

    @property
    def has_images(self) -> bool:
        return any(part.image_url for part in self.content)

    def for_template(self) -> Json:
        parts = [
            {"type": "image"} if part.text is None else {"type": "text", "text": part.text} for part in self.content
        ]
        message: Json = {"role": self.role, "content": parts if self.has_images else "".join(p["text"] for p in parts)}
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message | self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
