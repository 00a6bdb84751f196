"""The fields that give an answer a form: `tools`, `tool_choice` and `response_format`."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from typing_extensions import Self

from launcher.api.fields import Json, JsonObject, PlainJson, Text

MAX_TOOLS = 512
_MAY_ADD_PROPERTIES = {"additionalProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}

FunctionName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]


class Function(JsonObject):
    name: FunctionName
    description: Text | None = None
    parameters: PlainJson | None = None
    strict: bool | None = None

    def arguments_schema(self) -> Json:
        """A function takes no argument that it does not list, or a model may make up one after another."""
        schema: Json = {"type": "object", **(self.parameters or {"properties": {}})}
        listed, required = schema.get("properties"), schema.get("required", [])
        lists_them_all = (
            isinstance(listed, dict)
            and isinstance(required, list)
            and listed.keys() >= set(map(str, required))
            and schema.keys().isdisjoint(_MAY_ADD_PROPERTIES)
        )
        return schema | {"additionalProperties": False} if lists_them_all else schema


def _not_custom(kind: object) -> object:
    if kind == "custom":
        raise ValueError("custom tools are not supported: offer a function with one string argument")
    return kind


class Tool(JsonObject):
    type: Annotated[Literal["function"], BeforeValidator(_not_custom)]
    function: Function


class ChosenFunction(JsonObject):
    name: FunctionName


class NamedChoice(JsonObject):
    type: Literal["function"]
    function: ChosenFunction


class AllowedTools(JsonObject):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedChoice(JsonObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _one_of_the_choices(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(
            'it must be none, auto, required, a function as {"type": "function", "function": {"name": ...}}, or '
            '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [such functions]}}'
        ) from None


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedChoice | AllowedChoice, WrapValidator(_one_of_the_choices)
]


class NamedSchema(JsonObject):
    name: Text | None = None
    definition: PlainJson = Field({"type": "object"}, alias="schema")
    strict: bool | None = None


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not (self.json_schema and self.json_schema.model_fields_set):
            raise ValueError("the type json_schema needs 'json_schema', with a 'name' or a 'schema' in it")
        return self

    @property
    def strict(self) -> bool:
        return bool(self.json_schema and self.json_schema.strict)

    def answer_schema(self) -> Json | None:
        if self.type == "text":
            return None
        return self.json_schema.definition if self.json_schema else {"type": "object"}
