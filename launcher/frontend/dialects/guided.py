"""vLLM's fields that hold an answer to a form: `structured_outputs`, and the older `guided_json` and its like."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from launcher.frontend.errors import invalid
from launcher.frontend.fields import Json, JsonObject, PlainJson, Text, Unsupported, unsupported
from launcher.frontend.prompt.grammar.texts import from_choices, from_grammar, from_regex
from launcher.frontend.request import AnswerFormat

_Kind = Literal["json", "choice", "regex", "grammar"]


def _parsed(schema: object) -> object:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        raise ValueError("it must be a JSON schema, as an object or as its text") from None


_Schema = Annotated[PlainJson, BeforeValidator(_parsed, json_schema_input_type=str | Json)]
_Choices = Annotated[list[Text], Field(min_length=1, max_length=8192, fail_fast=True)]


class StructuredOutputs(JsonObject):
    definition: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    choice: _Choices | None = None
    regex: Text | None = None
    grammar: Text | None = Field(None, description="In GBNF or Lark.")
    structural_tag: Annotated[Unsupported, unsupported("to hold calls to a schema, use 'tools' with 'strict'")] = None
    whitespace_pattern: Annotated[Unsupported, unsupported("JSON has at most one space between its tokens")] = None
    disable_additional_properties: Annotated[
        Unsupported, unsupported("set 'additionalProperties' to false in the schema")
    ] = None


class GuidedFields(JsonObject):
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_choice: _Choices | None = None
    guided_regex: Text | None = None
    guided_grammar: Text | None = None

    def answer_format(self, own: AnswerFormat | None) -> AnswerFormat | None:
        """The one format that was asked for. `own` is from the dialect's own field, such as `response_format`."""
        given: list[tuple[str, _Kind, Any]] = [
            ("guided_json", "json", self.guided_json),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_grammar", "grammar", self.guided_grammar),
        ]
        if newer := self.structured_outputs:
            given += [
                ("structured_outputs.json", "json", newer.definition),
                ("structured_outputs.json_object", "json", {"type": "object"} if newer.json_object else None),
                ("structured_outputs.choice", "choice", newer.choice),
                ("structured_outputs.regex", "regex", newer.regex),
                ("structured_outputs.grammar", "grammar", newer.grammar),
            ]
        given = [each for each in given if each[2] is not None]
        origins = [origin for origin, _, _ in given] + ([own.origin] if own else [])
        if len(origins) > 1:
            raise invalid(origins[0], f"an answer has one form, so give either it or '{origins[1]}'")
        return _format(*given[0]) if given else own


def _format(origin: str, kind: _Kind, value: Any) -> AnswerFormat:
    if kind == "json":
        return AnswerFormat(value, origin=origin)
    if kind == "choice":
        return AnswerFormat(from_choices(origin, value), origin=origin)
    return AnswerFormat((from_regex if kind == "regex" else from_grammar)(origin, value), origin=origin)
