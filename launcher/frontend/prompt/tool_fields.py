"""The fields that give an answer a form: `tools`, `tool_choice` and `response_format`."""

from typing import Annotated, Literal

from pydantic import (
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from launcher.frontend.fields import Json, JsonObject, PlainJson, Text

MAX_TOOLS = 512
_MAY_ADD_PROPERTIES = {"additionalProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}

FunctionName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]


class Function(JsonObject):
    name: FunctionName
    description: Text | None = None
    parameters: PlainJson | None = None
    strict: bool | None = None

    def arguments_schema(self) -> Json:
        """Its parameters, closed to unlisted arguments. Otherwise a model may make up one after another."""
        schema: Json = {"type": "object", **(self.parameters or {"properties": {}})}
        listed, required = schema.get("properties"), schema.get("required", [])
        lists_them_all = (
            isinstance(listed, dict)
            and isinstance(required, list)
            and listed.keys() >= set(map(str, required))
            and schema.keys().isdisjoint(_MAY_ADD_PROPERTIES)
        )
        return schema | {"additionalProperties": False} if lists_them_all else schema


class CustomGrammar(JsonObject):
    syntax: Literal["lark", "regex"]
    definition: Text


class CustomFormat(JsonObject):
    type: Literal["text", "grammar"]
    grammar: CustomGrammar | None = None


class CustomTool(JsonObject):
    """It takes any text. Models are taught only functions, so they are shown one with the argument `input`."""

    name: FunctionName
    description: Text = ""
    format: CustomFormat | None = None

    @property
    def grammar(self) -> CustomGrammar | None:
        return self.format.grammar if self.format else None

    def as_function(self) -> Function:
        text = {"type": "string"}
        if self.grammar and self.grammar.syntax == "regex":
            text["pattern"] = f"^(?:{self.grammar.definition})$"
        elif self.grammar:
            text["description"] = f"It must follow this Lark grammar:\n{self.grammar.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        fields = {"name": self.name, "description": self.description, "parameters": parameters, "strict": True}
        return Function.model_validate(fields)


class FunctionOrCustom(JsonObject):
    """A subclass has the fields `function` and `custom`. The one that `type` names is required."""

    model_config = ConfigDict(validate_default=True)
    type: Literal["function", "custom"]

    @field_validator("function", "custom", check_fields=False)
    @classmethod
    def _is_there_if_named(cls, value: object, info: ValidationInfo) -> object:
        if value is None and info.field_name == info.data.get("type"):
            raise ValueError("field required")
        return value

    @property
    def name(self) -> str:
        return str(getattr(self, self.type).name)


class Tool(FunctionOrCustom):
    function: Function | None = None
    custom: CustomTool | None = None


class ChosenTool(JsonObject):
    name: FunctionName


class NamedChoice(FunctionOrCustom):
    function: ChosenTool | None = None
    custom: ChosenTool | None = None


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
