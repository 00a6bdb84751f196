"""From schemas and tools to a grammar in llguidance's Lark syntax."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from launcher.frontend.errors import invalid
from launcher.frontend.fields import Json
from launcher.frontend.prompt.grammar.calls import ANY_TEXT, CallRules, tag_symbol
from launcher.frontend.prompt.grammar.keywords import Rewriter
from launcher.frontend.prompt.grammar.texts import TextGrammar
from launcher.frontend.prompt.tool_fields import Function
from launcher.frontend.reply.formats import THINK_CLOSING, THINK_OPENING
from launcher.frontend.reply.parser import ReplyRules
from launcher.frontend.vocabulary import Vocabulary

MAX_SCHEMA_BYTES = 128 << 10
# With free whitespace, a model can write newlines until `max_tokens`. This also replaces a client's own options.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Schema(NamedTuple):
    """A part of a grammar that can be at fault by itself."""

    field: str  # of the request
    lark: str  # a whole grammar of it alone
    patterned: list[str]  # the JSON schemas of its strings that have a pattern
    is_json: bool = True


@dataclass(frozen=True)
class Grammar:
    serialized: str
    schemas: tuple[Schema, ...]
    vocabulary: Vocabulary


def build_grammar(
    vocabulary: Vocabulary,
    answer: Json | TextGrammar | None,
    functions: dict[str, Function],
    rules: ReplyRules,
    *,
    may_think: bool,
    strict: bool = False,
    field: str = "response_format",
) -> Grammar:
    """A grammar for a reply that either fits `answer` or calls `functions`, which are keyed by their request fields.

    With no `answer`, and rules that are strict but not forced, the reply may be any text until a call begins. `strict`
    and `field` apply to an answer in JSON. Each function has its own.
    """
    is_free = answer is None and rules.strict and not rules.forced
    if is_free:  # Only a strict function has asked for its schema to be enforced.
        functions = {name: each if each.strict else _with_any_arguments(each) for name, each in functions.items()}
    given = [answer, *(function.parameters for function in functions.values())]
    if (size := sum(len(_compact(schema).encode()) for schema in given if isinstance(schema, dict))) > MAX_SCHEMA_BYTES:
        at_fault = "tools" if functions else field
        problem = f"the schemas take {size} bytes, and the limit is {MAX_SCHEMA_BYTES}"
        raise invalid(at_fault, problem, "schema_too_large")
    schemas, lines, bodies, nested = [], [], [], []
    if isinstance(answer, TextGrammar):
        schemas.append(Schema(answer.field, answer.lark, [], is_json=False))
        nested.append({"name": "answer", "lark_grammar": answer.lark})
        bodies.append("@answer")
    elif answer is not None:
        schemas.append(_written(field, answer, strict))
        lines.append(_as_rule("answer", schemas[-1]))
        bodies.append("answer")
    for index, (name, function) in enumerate(functions.items()):
        if (schema := function.arguments_schema())["type"] != "object":
            raise invalid(name, "its type must be object")
        schemas.append(_written(name, schema, bool(function.strict)))
        lines.append(_as_rule(f"arguments{index}", schemas[-1]))
    if functions:
        calls = CallRules(vocabulary, rules, [function.name for function in functions.values()])
        lines += calls.after_any_text() if is_free else calls.alone()
        bodies.append("calls")
    may_think = may_think or is_free  # The parser takes any reply that opens with the tag for a thought.
    opening = tag_symbol(vocabulary, THINK_OPENING)
    lead = ""
    if rules.starts_thinking:
        lead = "thought"
    elif may_think:
        lead = f"({opening} thought)?"
    if lead:
        lines += _thought_rules(vocabulary)
    lark = "\n".join([f"start: {lead} ({' | '.join(bodies)})", *lines])
    serialized = json.dumps({"grammars": [{"lark_grammar": lark}, *nested]}, ensure_ascii=False)
    return Grammar(serialized, tuple(schemas), vocabulary)


def _with_any_arguments(function: Function) -> Function:
    return function.model_copy(update={"parameters": {"type": "object"}})


def _written(field: str, schema: Json, strict: bool) -> Schema:
    rewriter, options = Rewriter(schema, strict=strict), {"x-guidance": _JSON_OPTIONS | {"lenient": not strict}}
    try:
        text = _compact(rewriter.rewritten() | options)
    except RecursionError:
        raise invalid(field, "the schema is too complex: it is nested too deeply", "schema_too_large") from None
    return Schema(field, f"start: %json {text}", [_compact(each | options) for each in rewriter.patterned])


def _as_rule(name: str, schema: Schema) -> str:
    return name + schema.lark.removeprefix("start")


def _compact(schema: Json) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _thought_rules(vocabulary: Vocabulary) -> list[str]:
    closing = tag_symbol(vocabulary, THINK_CLOSING)
    laziness = "[lazy]" if vocabulary.id_of(THINK_CLOSING) is None else ""  # or the text would run over the tag
    return [r"thought: closed /\n{1,2}/?", f"closed{laziness}: {ANY_TEXT} {closing}"]
