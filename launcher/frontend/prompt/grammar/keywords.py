"""Rewrites the JSON schemas that generators such as pydantic and Zod write, in keywords that llguidance enforces.

A keyword that cannot be rewritten stays as it is. llguidance then refuses it in a strict schema, and skips it in any
other. A malformed keyword stays too, so that llguidance names it in its error.
"""

import json
import re
from typing import Any

from launcher.frontend.fields import Json
from launcher.frontend.prompt.grammar.patterns import ANY_CHARACTER, translate

_HOLD_SCHEMAS = {"additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"}
_HOLD_NAMED_SCHEMAS = {"$defs", "definitions", "patternProperties", "properties"}
_ANNOTATIONS = {"$comment", "default", "description", "examples", "title"}
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
_STRING_KEYWORDS = ("format", "maxLength", "minLength", "pattern")
_DRAFT = re.compile(
    r"http://json-schema.org/draft-0[467]/schema#?|https://json-schema.org/draft/20(19-09|20-12)/schema"
)

# llguidance computes with 64 bits. A wider range is narrowed, so that every answer is still within it.
_LARGEST_BOUND = {"integer": 2**63 - 1024, "number": 10**18}
_LARGEST_LENGTH = 2**31 - 1

_BUILT_IN_FORMATS = {"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"}
_FORMATS_OF_ANY_TEXT = {"binary", "directory-path", "file-path", "password", "path"}
_HEX = "[0-9a-fA-F]"
_BASE64 = "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_UUIDS = {f"uuid{n}": f"^x{{8}}-x{{4}}-{n}x{{3}}-[89abAB]x{{3}}-x{{12}}$".replace("x", _HEX) for n in range(1, 9)}
_KEY_FORMATS = _UUIDS | {"uuid": "^x{8}(?:-x{4}){3}-x{12}$".replace("x", _HEX)}
_OTHER_FORMATS: dict[str, Json] = {
    **{name: {"pattern": pattern} for name, pattern in _UUIDS.items()},
    "base64": {"pattern": _BASE64},
    "byte": {"pattern": _BASE64},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "url": {"format": "uri"},
}


class Rewriter:
    """Every subschema keeps its place, since a `$ref` may point at any of them."""

    def __init__(self, root: Json, *, strict: bool) -> None:
        self._root, self._strict = root, strict
        self.patterned: list[Json] = []  # a schema for each string that has a pattern

    def rewritten(self) -> Json:
        schema = self._rewrite(self._root)
        return schema if isinstance(schema, dict) else {"allOf": [schema]}

    def _rewrite(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self._rewrite(each) for each in given]
        if not isinstance(given, dict):
            return given
        if given.get("not") in ({}, True):  # Zod's `never` and `undefined`
            return False
        schema = dict(given)
        for keyword, value in given.items():
            if keyword in _HOLD_SCHEMAS:
                schema[keyword] = self._rewrite(value)
            elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                name_of = self._pattern if keyword == "patternProperties" else str
                schema[keyword] = {name_of(name): self._rewrite(each) for name, each in value.items()}
        for step in (_drop_needless, _narrow_bounds, _require_tag, self._spell_format, self._spell_property_names):
            step(schema)
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = self._pattern(schema["pattern"], schema)
        return schema

    def _pattern(self, pattern: str, beside: Json | None = None) -> str:
        pattern = translate(pattern, strict=self._strict)
        others = {keyword: beside[keyword] for keyword in _STRING_KEYWORDS if keyword in beside} if beside else {}
        self.patterned.append({"type": "string", **others, "pattern": pattern})
        return pattern

    def _spell_format(self, schema: Json) -> None:
        name = schema.get("format")
        if not isinstance(name, str) or name in _BUILT_IN_FORMATS:
            return
        if name in _FORMATS_OF_ANY_TEXT or "pattern" in schema:  # Zod spells out each of its own formats.
            del schema["format"]
        elif name in _OTHER_FORMATS:
            _replace(schema, "format", _OTHER_FORMATS[name])

    def _spell_property_names(self, schema: Json) -> None:
        names = self._followed(schema.get("propertyNames"))
        if not isinstance(names, dict):
            return
        names = _numbers_as_names(names)
        if names.get("type", "string") != "string":
            return
        rules = {keyword: value for keyword, value in names.items() if keyword not in {"type", *_ANNOTATIONS}}
        listed = [rules["const"]] if "const" in rules else rules.get("enum")
        pattern, covered = _key_pattern(rules)
        if not rules:
            del schema["propertyNames"]
        elif len(rules) == 1 and isinstance(listed, list):
            allowed = {name: True for name in listed if isinstance(name, str)}
            _replace(schema, "propertyNames", {"properties": allowed, "additionalProperties": False})
        elif pattern and (rules.keys() <= covered or not self._strict) and "patternProperties" not in schema:
            allowed = {self._pattern(pattern): True}
            _replace(schema, "propertyNames", {"patternProperties": allowed, "additionalProperties": False})

    def _followed(self, schema: Any) -> Any:
        """What a lone `$ref` names in `$defs`, as pydantic writes an enum."""
        if schema is True:
            return {}
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            for section in ("$defs", "definitions"):
                if isinstance(named := self._root.get(section), dict):
                    return named.get(str(schema["$ref"]).removeprefix(f"#/{section}/"), schema)
        return schema


def _numbers_as_names(names: Json) -> Json:
    """pydantic lists the keys of `dict[IntEnum, ...]` as numbers, and reads them from the strings that spell those."""
    listed = [names["const"]] if "const" in names else names.get("enum")
    if names.get("type") not in ("integer", "number") or not isinstance(listed, list):
        return names
    others = {keyword: value for keyword, value in names.items() if keyword != "const"}
    return others | {"type": "string", "enum": [json.dumps(number) for number in listed]}


def _key_pattern(rules: Json) -> tuple[str | None, set[str]]:
    """A pattern for the names of properties, and the keywords that it stands for."""
    if isinstance(rules.get("pattern"), str):
        return rules["pattern"], {"pattern", "format"}
    if str(rules.get("format")) in _KEY_FORMATS:
        return _KEY_FORMATS[rules["format"]], {"format"}
    if "minLength" in rules or "maxLength" in rules:
        lengths = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
        return f"^{ANY_CHARACTER}{{{lengths}}}$", {"minLength", "maxLength"}
    return None, set()


def _replace(schema: Json, keyword: str, rule: Json) -> None:
    if isinstance(others := schema.get("allOf", []), list):
        del schema[keyword]
        schema["allOf"] = [*others, rule]


def _drop_needless(schema: Json) -> None:
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    if isinstance(draft := schema.get("$schema"), str) and not _DRAFT.fullmatch(draft):
        del schema["$schema"]  # llguidance would look for it, and generators often name no draft.
    if "unevaluatedProperties" in schema and schema.keys().isdisjoint(_APPLICATORS):
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))


def _narrow_bounds(schema: Json) -> None:
    largest = _LARGEST_BOUND["integer" if schema.get("type") == "integer" else "number"]
    limits = [("maximum", 1, largest), ("exclusiveMaximum", 1, largest), ("maxLength", 1, _LARGEST_LENGTH)]
    for keyword, sign, limit in [*limits, ("minimum", -1, largest), ("exclusiveMinimum", -1, largest)]:
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > limit:
            schema[keyword] = sign * limit


def _require_tag(schema: Json) -> None:
    """pydantic leaves a union's tag optional if it has a default, yet cannot read a value that lacks it."""
    discriminator = schema.get("discriminator")
    if isinstance(discriminator, dict) and isinstance(tag := discriminator.get("propertyName"), str):
        schema.setdefault("required", [tag])
