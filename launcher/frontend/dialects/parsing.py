"""From the bytes of a body to a checked object, and what becomes of the fields that its schema lacks."""

import json
import json.scanner
from collections.abc import Iterator
from typing import Any

from launcher.frontend.errors import ApiError, printable
from launcher.frontend.fields import Body, JsonObject, validate

_MANY_VALUES = 20_000
_MOST_DIGITS = 4000

# These never change an answer.
IGNORED = {
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Where a route does not implement one of these, it takes only a value that asks for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "continue_final_message": [False],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_reasoning": [True],
    "length_penalty": [1],
    "modalities": [["text"]],
    "parallel_tool_calls": [True, False],
    "return_tokens_as_token_ids": [False],
    "spaces_between_special_tokens": [False, True],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
}


def parse(kind: type[Body], data: bytes) -> Body:
    """Refuses a field that `kind` lacks, unless it cannot change the answer."""
    fields = load_object(data)
    if type(best_of := fields.get("best_of")) is int and best_of == fields.get("n"):  # The best n of n are all of them.
        del fields["best_of"]
    if (name := next(_unknown(kind, fields), None)) is not None:
        param = printable(name)
        raise ApiError(400, f"The parameter '{param}' is not supported.", param=param, code="unsupported_parameter")
    return validate(kind, fields)


def parse_leniently(kind: type[Body], data: bytes) -> tuple[Body, list[str]]:
    """Also gives the fields that `parse` would refuse. Agents add new ones with most releases."""
    fields = load_object(data)
    return validate(kind, fields), list(_unknown(kind, fields))


def _unknown(kind: type[JsonObject], fields: dict[str, Any]) -> Iterator[str]:
    known = kind.model_fields.keys() | IGNORED
    return (name for name, value in fields.items() if not (value is None or name in known or _is_neutral(name, value)))


def _is_neutral(name: str, value: object) -> bool:
    return any(_is_same_json(value, each) for each in NEUTRAL.get(name, ()))


def _is_same_json(one: object, other: object) -> bool:
    if isinstance(one, bool) or isinstance(other, bool):  # Python takes true for 1, and JSON does not.
        return one is other
    return one == other


def load_object(data: bytes) -> dict[str, Any]:
    try:
        value = _load_json(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return value


def _load_json(text: str) -> object:
    decoder = json.JSONDecoder(parse_int=_integer)
    if sum(map(text.count, ",[{")) > _MANY_VALUES:  # The C scanner would hold the GIL, and stall every stream.
        decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def _integer(digits: str) -> int:
    """Python refuses to read thousands of digits. A shortened number is still out of range, so its field is refused."""
    return int(digits[:_MOST_DIGITS])
