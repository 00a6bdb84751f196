"""From schemas and tools to a grammar in llguidance's Lark syntax."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from launcher.frontend.errors import invalid
from launcher.frontend.fields import Json
from launcher.frontend.prompt.grammar.keywords import Rewriter
from launcher.frontend.prompt.tool_fields import Function
from launcher.frontend.reply.formats import THINK_CLOSING, THINK_OPENING
from launcher.frontend.reply.parser import ReplyRules
from launcher.frontend.vocabulary import Vocabulary

MAX_SCHEMA_BYTES = 128 << 10
# With free whitespace, a model can write newlines until `max_tokens`. This also replaces a client's own options.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = r"/(.|\n)*/"


class Schema(NamedTuple):
    field: str  # of the request
    text: str  # as llguidance takes it
    patterned: list[str]  # the schemas of its strings that have a pattern


@dataclass(frozen=True)
class Grammar:
    serialized: str
    schemas: tuple[Schema, ...]
    vocabulary: Vocabulary


def build_grammar(
    vocabulary: Vocabulary,
    answer: Json | None,
    functions: dict[str, Function],
    rules: ReplyRules,
    *,
    may_think: bool,
    strict: bool = False,
) -> Grammar:
    """The reply is a value of the schema `answer`, or calls of `functions`, which are keyed by their fields.

    `strict` is the answer's. A function has its own.
    """
    given = [answer, *(function.parameters for function in functions.values())]
    if (size := sum(len(_compact(schema).encode()) for schema in given if schema)) > MAX_SCHEMA_BYTES:
        field = "tools" if functions else "response_format"
        raise invalid(field, f"the schemas take {size} bytes, and the limit is {MAX_SCHEMA_BYTES}", "schema_too_large")
    schemas, lines, bodies = [], [], []
    if answer is not None:
        schemas.append(_written("response_format", answer, strict))
        bodies.append("schema0")
    if functions:
        calls = []
        for field, function in functions.items():
            schema = function.arguments_schema()
            if schema["type"] != "object":
                raise invalid(field, "its type must be object")
            calls.append(f"{json.dumps(rules.call_format.head(function.name))} schema{len(schemas)}")
            schemas.append(_written(field, schema, bool(function.strict)))
        lines += [f"named: {' | '.join(calls)}", *_call_rules(vocabulary, rules)]
        bodies.append("calls")
    lines += [f"schema{index}: %json {schema.text}" for index, schema in enumerate(schemas)]
    lead = "thought" if rules.starts_thinking else f"({_tag(vocabulary, THINK_OPENING)} thought)?" if may_think else ""
    if lead:
        lines += _thought_rules(vocabulary)
    lark = "\n".join([f"start: {lead} ({' | '.join(bodies)})", *lines])
    return Grammar(json.dumps({"grammars": [{"lark_grammar": lark}]}, ensure_ascii=False), tuple(schemas), vocabulary)


def _written(field: str, schema: Json, strict: bool) -> Schema:
    rewriter, options = Rewriter(schema, strict=strict), {"x-guidance": _JSON_OPTIONS | {"lenient": not strict}}
    try:
        text = _compact(rewriter.rewritten() | options)
    except RecursionError:
        raise invalid(field, "the schema is too complex: it is nested too deeply", "schema_too_large") from None
    return Schema(field, text, [_compact(each | options) for each in rewriter.patterned])


def _compact(schema: Json) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _tag(vocabulary: Vocabulary, tag: str) -> str:
    """llguidance never takes an added token for its text, so a tag that is one token is named by its id."""
    token_id = vocabulary.id_of(tag)
    return json.dumps(tag) if token_id is None else f"<[{token_id}]>"


def _call_rules(vocabulary: Vocabulary, rules: ReplyRules) -> list[str]:
    form, call = rules.call_format, 'named "}"'
    if form.is_list:
        more = f'(", " {call})*' if rules.parallel else ""
        return [f'calls: {_tag(vocabulary, form.opening)} "[" {call} {more} "]"']
    if form.opening:
        call = rf'{_tag(vocabulary, form.opening)} "\n" {call} "\n" {_tag(vocabulary, form.closing)}'
    return [f"call: {call}", r'calls: call ("\n" call)*' if rules.parallel and form.parallel else "calls: call"]


def _thought_rules(vocabulary: Vocabulary) -> list[str]:
    closing = _tag(vocabulary, THINK_CLOSING)
    laziness = "[lazy]" if vocabulary.id_of(THINK_CLOSING) is None else ""  # or the text would run over the tag
    return [r"thought: closed /\n{1,2}/?", f"closed{laziness}: {_ANY_TEXT} {closing}"]
