"""What the schemas that generators write allow, with and without `strict`."""

import enum
import json
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from launcher.frontend.prompt.grammar.build import build_grammar
from launcher.frontend.prompt.tool_fields import Function
from launcher.frontend.reply.parser import ReplyRules
from launcher.frontend.vocabulary import Vocabulary
from tests.chats import DIGIT, record
from tests.cluster.harness import TINY
from worker.matcher import Compiler, GrammarError

VOCABULARY = Vocabulary((TINY / "tokenizer.json").read_text(encoding="utf-8"))
COMPILER = Compiler(VOCABULARY.tokenizer_json, 400)
END = 2
UUID4 = "8c1f0a52-3b7d-4e19-9a40-5d2c6e8f7b13"


class Size(str, enum.Enum):
    S = "s"
    M = "m"


class Level(enum.IntEnum):
    LOW = -1
    HIGH = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def text(**rules):
    return {"type": "string", **rules}


def keyed_by(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": DIGIT, **more}


def compiled(schema, strict, functions=None):
    grammar = build_grammar(VOCABULARY, schema, functions or {}, ReplyRules(), may_think=False, strict=strict)
    return COMPILER.compile(grammar.serialized)


def allows(start, value):
    matcher = start.copy()
    for token in VOCABULARY.encode(json.dumps(value, ensure_ascii=False), add_special_tokens=False).ids:
        if not matcher.allowed([END])[token]:
            return False
        matcher.consume(token)
    return matcher.allowed([END])[END]


# Each is a schema, a value that it allows, and values that it does not.
ENFORCED = [
    (keyed_by(text()), {"any": 1}, {"any": "1"}),
    (keyed_by(text(enum=["a", "b"])), {"b": 1}, {"c": 1}, {"a": "1"}),
    (keyed_by(text(enum=["a", "b"]), required=["a", "b"]), {"a": 1, "b": 2}, {"a": 1}),
    (keyed_by(text(pattern="^x-")), {"x-a": 1}, {"a": 1}, {"x-a": "1"}),
    (keyed_by(text(minLength=2)), {"ab": 1}, {"a": 1}),
    (of(dict[Size, int]), {"m": 1}, {"l": 1}),
    (of(dict[Level, bool]), {"-1": True, "2": False}, {"1": True}, {"HIGH": True}, {"2": 1}),
    (keyed_by({"type": "number", "const": 1.5}), {"1.5": 1}, {"1": 1}),
    (of(dict[uuid.UUID, int]), {UUID4: 1}, {"a": 1}),
    (of(Path), "/a b/c", 1),
    (of(bytes), "abc", 1),
    (of(pydantic.SecretStr), "abc", 1),
    (of(pydantic.UUID4), UUID4, UUID4.replace("-4e", "-1e")),
    (of(pydantic.Base64Bytes), "YQ==", "YQ"),
    (of(pydantic.IPvAnyAddress), "::1", "host"),
    (of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), {"kind": "dog"}, {"lives": 9}),
    (text(format="starts_with", pattern="^a-.*"), "a-b", "b"),
    ({"type": "integer", "minimum": -(2**63), "exclusiveMaximum": 2**63}, -(10**18), 2**63),
    ({"type": "number", "minimum": 0, "maximum": 3.4028234663852886e38}, 1.5, -1),
    (text(maxLength=2**53 - 1), "a", 1),
    ({"anyOf": [{"not": {}}, text()]}, "a", 1),
    ({"type": "array", "items": DIGIT, "uniqueItems": False}, [1, 1], ["1"]),
    ({"type": "object", "properties": {"a": DIGIT}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
    ({"$schema": "http://json-schema.org/schema#", **DIGIT}, 1, 10),
    (record(a=keyed_by(text(minLength=1)), b={"$ref": "#/properties/a/additionalProperties"}), {"a": {}, "b": 1}, {}),
    (record(format=text(), pattern={"const": {"not": {}}}), {"format": "", "pattern": {"not": {}}}, {}),
    (text(pattern=r"^[^]{2}$"), "a\n", "a"),
    (text(pattern=r"^{[a[&&]}\<$"), "{[}<", "{b}<"),
    (text(pattern=r"\A[\s-_]{,2}\Z"), " -", "a", "___"),
    (text(pattern=r"^\uD83D\uDC0E[[:digit:](?=]$"), "🐎=", "🐎a"),
    (text(pattern=r"^[^]]\p{L}$"), "aé", "]a"),
]
PARTLY_ENFORCED = [
    (of(set[int]), [1, 2], ["1"]),
    (text(format="colour", maxLength=3), "red", "green"),
    (text(pattern=r"^(?=.*([A-Z]|\)))(?!.*[)])\w{3}$"), "aBc", "aB"),
    (text(pattern=r"^\b(a|b)-\1$"), "a-a", "c-c"),
    (keyed_by(text(pattern="^x", maxLength=3)), {"xa": 1}, {"a": 1}),
    ({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {}),
    (record(a=DIGIT) | {"if": {"required": ["a"]}, "then": {"not": {"required": ["b"]}}}, {"a": 1}, {"a": 10}),
]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("case", ENFORCED, ids=lambda case: json.dumps(case[0])[:60])
def test_what_can_be_enforced_is(case, strict):
    schema, right, *wrong = case
    matcher = compiled(schema, strict)
    assert allows(matcher, right) and not any(allows(matcher, each) for each in wrong)


@pytest.mark.parametrize("case", PARTLY_ENFORCED, ids=lambda case: json.dumps(case[0])[:60])
def test_the_rest_is_refused_if_strict_and_otherwise_skipped(case):
    schema, right, wrong = case
    with pytest.raises(GrammarError):
        compiled(schema, strict=True)
    matcher = compiled(schema, strict=False)
    assert allows(matcher, right) and not allows(matcher, wrong)


def test_a_decimal_is_served_whatever_pattern_pydantic_gives_it():
    assert allows(compiled(of(Annotated[Decimal, pydantic.Field(max_digits=5, decimal_places=2)]), False), "1.25")


@pytest.mark.parametrize("schema", [text(pattern="(?=a"), text(pattern="[a"), {"type": "foo"}, {"allOf": 1}])
def test_a_malformed_schema_is_refused_even_without_strict(schema):
    with pytest.raises(GrammarError):
        compiled(schema, strict=False)


def test_each_function_is_strict_or_not_by_itself():
    parameters = record(tags=of(set[str]))
    compiled(DIGIT, True, {"f": Function(name="f", parameters=parameters)})
    with pytest.raises(GrammarError, match="uniqueItems"):
        compiled(DIGIT, False, {"f": Function(name="f", parameters=parameters, strict=True)})


def test_hundreds_of_optional_properties_can_be_followed():
    schema = {"type": "object", "properties": {f"p{i}": DIGIT for i in range(1001)}, "additionalProperties": False}
    assert allows(compiled(schema, strict=True), {"p0": 1, "p1000": 2})
