"""What the body of a request for a message may hold, whatever the model."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from launcher.frontend.dialects.schema import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    Effort,
    Hosted,
    OptionFields,
    Stops,
    TemplateFields,
    TokenCount,
    by_type,
    text_as_list,
)
from launcher.frontend.fields import JsonObject, PlainJson, Text
from launcher.frontend.prompt.tool_fields import MAX_TOOLS, FunctionName

_HOSTED_BLOCKS = r"\w+_tool_use|\w+_tool_result"  # what hosted tools left in a history
_NO_FILES = "the model cannot read it: send its content as text or as images"
_AS_BLOCKS = text_as_list("text", type="text")
_BOUNDED = Field(max_length=MAX_CONTENT_PARTS, fail_fast=True)


class TextBlock(JsonObject):
    type: Literal["text"]
    text: Text


class Base64Source(JsonObject):
    type: Literal["base64"]
    data: str


class UrlSource(JsonObject):
    type: Literal["url"]
    url: str


class ImageBlock(JsonObject):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, by_type(Base64Source, UrlSource)]


class TextSource(JsonObject):
    type: Literal["text"]
    data: Text


class DocumentBlock(JsonObject):
    type: Literal["document"]
    source: Annotated[TextSource, by_type(TextSource, refused=dict.fromkeys(("base64", "url", "file"), _NO_FILES))]
    title: Text = ""
    context: Text = ""


class ToolReference(JsonObject):
    type: Literal["tool_reference"]
    tool_name: Text


Shown = TextBlock | ImageBlock | DocumentBlock | ToolReference
_Results = Annotated[list[Annotated[Shown, by_type(TextBlock, ImageBlock, DocumentBlock, ToolReference)]], _BOUNDED]


class ToolResultBlock(JsonObject):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: Annotated[_Results, BeforeValidator(_AS_BLOCKS, json_schema_input_type=str | _Results)] = Field([])
    is_error: bool = False


class ToolUseBlock(JsonObject):
    type: Literal["tool_use"]
    id: Text
    name: Text
    input: PlainJson


class ThinkingBlock(JsonObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""


AnyBlock = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ToolResultBlock | ToolUseBlock | ThinkingBlock | Hosted,
    by_type(TextBlock, ImageBlock, DocumentBlock, ToolResultBlock, ToolUseBlock, ThinkingBlock, hosted=_HOSTED_BLOCKS),
]
_Blocks = Annotated[list[AnyBlock], _BOUNDED]
_Texts = Annotated[list[TextBlock], _BOUNDED]


class Turn(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, BeforeValidator(_AS_BLOCKS, json_schema_input_type=str | _Blocks)]

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        for block in self.content:
            owner = "assistant" if isinstance(block, ToolUseBlock | ThinkingBlock) else "user"
            if self.role != owner and not isinstance(block, TextBlock | Hosted):
                raise ValueError(f"a block of the type {block.type} needs the role {owner}")
        return self


class ClientTool(JsonObject):
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: Text | None = None
    input_schema: PlainJson
    strict: bool | None = None


class ToolUse(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs 'name'")
        return self


class Thinking(JsonObject):
    type: Literal["enabled", "disabled", "adaptive"]


class OutputFormat(JsonObject):
    type: Literal["json_schema"]
    definition: PlainJson = Field(alias="schema")


class OutputConfig(JsonObject):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(OptionFields, TemplateFields):
    """Other fields are ignored, since agents add new ones with most releases."""

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Annotated[_Texts, BeforeValidator(_AS_BLOCKS, json_schema_input_type=str | _Texts)] = Field([])
    tools: list[Annotated[ClientTool | Hosted, by_type(ClientTool, hosted=r"\w+")]] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: ToolUse | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The older `output_config.format`.")
    mcp_servers: Any = Field(None, description="Left out, like any hosted tool.")


class MessagesBody(CountTokensBody):
    """Other fields are ignored, since agents add new ones with most releases."""

    max_tokens: TokenCount
    stop_sequences: Stops = Field([])
