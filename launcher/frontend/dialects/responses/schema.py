"""What the body of a request for a response may hold, whatever the model."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from launcher.frontend.dialects.schema import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    Effort,
    Hosted,
    OptionFields,
    StopOrStops,
    TemplateFields,
    TokenCount,
    Verbosity,
    by_type,
    text_as_list,
)
from launcher.frontend.fields import JsonObject, PlainJson, Text, Unsupported, unsupported
from launcher.frontend.prompt.tool_fields import MAX_TOOLS, Function, FunctionName

_HOSTED_ITEMS = r"\w+_call|\w+_output|mcp_\w+"  # what hosted tools left in a history
_NO_STATE = "Paddock stores no responses, so send the whole history in 'input'"
_NO_FILES = "the model cannot read files: send their content as text or as images"


class TextPart(JsonObject):
    type: Literal["input_text", "output_text", "text"]
    text: Text


class RefusalPart(JsonObject):
    type: Literal["refusal"]
    text: Text = Field(alias="refusal")


class ImagePart(JsonObject):
    type: Literal["input_image"]
    image_url: str = Field(description="A data URL, or one of an allowed host. There are no files for `file_id`.")


Part = Annotated[
    TextPart | RefusalPart | ImagePart,
    by_type(TextPart, RefusalPart, ImagePart, refused={"input_file": _NO_FILES, "input_audio": _NO_FILES}),
]
_Parts = Annotated[list[Part], Field(max_length=MAX_CONTENT_PARTS, fail_fast=True)]
Content = Annotated[_Parts, BeforeValidator(text_as_list("text", type="text"), json_schema_input_type=str | _Parts)]


class MessageItem(JsonObject):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningText(JsonObject):
    text: Text


class ReasoningItem(JsonObject):
    type: Literal["reasoning"]
    content: list[ReasoningText] = Field([], max_length=MAX_CONTENT_PARTS, fail_fast=True)
    summary: list[ReasoningText] = Field([], max_length=MAX_CONTENT_PARTS, fail_fast=True)


class CallItem(JsonObject):
    type: Literal["function_call", "custom_tool_call"]
    call_id: Text = ""
    name: Text
    namespace: Text = ""
    arguments: Text = Field("", description="Of a function.")
    input: Text = Field("", description="Of a custom tool.")


class OutputItem(JsonObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Text = ""
    output: Content


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem | Hosted,
    by_type(
        MessageItem,
        ReasoningItem,
        CallItem,
        OutputItem,
        hosted=_HOSTED_ITEMS,
        refused={"item_reference": _NO_STATE, "compaction": _NO_STATE},
    ),
]
_Items = Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class FunctionTool(Function):
    type: Literal["function"]


class InputFormat(JsonObject):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: Text | None = None

    @model_validator(mode="after")
    def _has_its_grammar(self) -> Self:
        if self.type == "grammar" and (self.syntax is None or self.definition is None):
            raise ValueError("the type grammar needs 'syntax' and 'definition'")
        return self


class FreeFormTool(JsonObject):
    type: Literal["custom"]
    name: FunctionName
    description: Text = ""
    format: InputFormat | None = None


class Namespace(JsonObject):
    type: Literal["namespace"]
    name: FunctionName
    description: Text = ""
    tools: list[Annotated[FunctionTool | FreeFormTool, by_type(FunctionTool, FreeFormTool)]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


AnyTool = Annotated[
    FunctionTool | FreeFormTool | Namespace | Hosted, by_type(FunctionTool, FreeFormTool, Namespace, hosted=r"\w+")
]


class NamedTool(JsonObject):
    type: Literal["function", "custom"]
    name: FunctionName
    namespace: Text | None = None


class AllowedSubset(JsonObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Annotated[NamedTool | Hosted, by_type(NamedTool, hosted=r"\w+")]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


class TextFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    name: Text | None = None
    definition: PlainJson | None = Field(None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.definition is None:
            raise ValueError("the type json_schema needs 'schema'")
        return self


class TextConfig(JsonObject):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningConfig(JsonObject):
    effort: Effort | None = None


class ResponsesBody(OptionFields, TemplateFields):
    """Other fields are ignored, since agents add new ones with most releases."""

    previous_response_id: Annotated[Unsupported, unsupported(_NO_STATE)] = None
    conversation: Annotated[Unsupported, unsupported(_NO_STATE)] = None
    prompt: Annotated[Unsupported, unsupported("Paddock stores no prompts, so send its text in 'instructions'")] = None
    background: Annotated[Unsupported, unsupported("Paddock stores no responses, so wait for this one")] = None
    top_logprobs: Annotated[Unsupported, unsupported("for log-probabilities, use /v1/chat/completions")] = None
    input: Annotated[_Items, BeforeValidator(text_as_list("content", role="user"), json_schema_input_type=str | _Items)]
    instructions: Text | None = None
    max_output_tokens: TokenCount | None = None
    stop: StopOrStops = Field([])
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | AllowedSubset,
        by_type(NamedTool, AllowedSubset, words=("none", "auto", "required")),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None
    metadata: PlainJson = Field({})
