"""A chat's messages, as OpenAI's clients send them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from launcher.frontend import request
from launcher.frontend.dialects.schema import MAX_CONTENT_PARTS, text_as_list
from launcher.frontend.fields import JsonObject, Text
from launcher.frontend.prompt.tool_fields import MAX_TOOLS, FunctionOrCustom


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

    def neutral(self, origin: str) -> str | request.Image:
        if self.image_url:
            return request.Image(self.image_url.url, f"{origin}.image_url")
        return self.text or self.refusal or ""


Parts = Annotated[list[ContentPart], Field(max_length=MAX_CONTENT_PARTS, fail_fast=True)]


class CalledFunction(JsonObject):
    name: Text
    arguments: Text = ""

    def neutral(self, call_id: str) -> request.Call:
        return request.Call.from_text(call_id, self.name, self.arguments)


class CalledCustomTool(JsonObject):
    name: Text
    input: Text = ""

    def neutral(self, call_id: str) -> request.Call:
        return request.Call.of_custom_tool(call_id, self.name, self.input)


class EarlierCall(FunctionOrCustom):
    id: Text = ""
    type: Literal["function", "custom"] = "function"
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        Parts, BeforeValidator(text_as_list("text", type="text"), json_schema_input_type=str | Parts)
    ] = Field([])
    name: Text | None = None
    reasoning: Text | None = None
    reasoning_content: Text | None = Field(None, description="Another name for `reasoning`.")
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

    def neutral(self, origin: str) -> request.Message:
        content = [part.neutral(f"{origin}.content[{index}]") for index, part in enumerate(self.content)]
        if self.refusal:
            content.append(f"\n{self.refusal}" if content else self.refusal)
        call_id = self.tool_call_id
        if self.role == "function" and call_id is None:
            call_id = self.name or ""
        return request.Message(
            role="tool" if self.role == "function" else self.role,
            origin=origin,
            content=content,
            reasoning=self.reasoning or self.reasoning_content,
            calls=[getattr(call, call.type).neutral(call.id) for call in self.calls],
            call_id=call_id,
            name=self.name,
        )
