"""The value of --speculative-config, with vLLM's names."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

MOST_DRAFT_TOKENS = 31  # With the sequence's own token, they fill the widest step that has drafts.
_DEFAULT_TOKENS = {"none": None, "ngram": 16, "draft_model": 6}
_OTHER_NAMES = {"ngram_match": "ngram"}  # FastDeploy's
_EXAMPLE = '{"method": "ngram"}'


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    method: Literal["none", "ngram", "draft_model"]
    model: str | None = None  # a hub name or a folder
    num_speculative_tokens: int | None = None  # the most in one draft

    def __str__(self) -> str:
        return json.dumps(self.model_dump(exclude_none=True))


def read_speculative_config(value: object) -> SpeculativeConfig | None:
    """From JSON or a mapping, with the defaults filled in. Raises `ValueError`."""
    if value is None or isinstance(value, SpeculativeConfig):
        return value
    if isinstance(value, str):
        try:
            value = json.loads(value, object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, RecursionError):
            raise ValueError(f"it is not JSON. Write it as '{_EXAMPLE}', with the quotes") from None
    if not isinstance(value, dict):
        raise ValueError(f"it should be an object, such as {_EXAMPLE}")
    given = _without_repeats((key, each) for key, each in value.items() if each is not None)
    if given.get("model") in ("ngram", "[ngram]"):  # as older releases of vLLM have it
        given = {"method": "ngram"} | {key: each for key, each in given.items() if key != "model"}
    model = given.get("model")
    method = given.get("method", "draft_model" if "model" in given else None)
    if isinstance(method, str):
        method = _OTHER_NAMES.get(method.lower(), method.lower())
    if method is not None and not (isinstance(method, str) and method in _DEFAULT_TOKENS):
        raise ValueError(f"there is no method {method!r}. Use ngram, draft_model with a smaller model, or none")
    if unknown := [key for key in given if key not in SpeculativeConfig.model_fields]:
        raise ValueError(
            f"there is no key {' or '.join(map(repr, unknown))}. Give only method, model and num_speculative_tokens"
        )
    if method is None:
        raise ValueError("it needs a method: ngram, draft_model or none")
    if method == "draft_model" and not (isinstance(model, str) and model):
        raise ValueError("draft_model needs a model: give the hub name or the folder of a smaller one")
    if method != "draft_model" and model is not None:
        raise ValueError(f"the method {method} takes no model. Drop the model, or use draft_model")
    tokens = given.get("num_speculative_tokens", _DEFAULT_TOKENS[method])
    if isinstance(tokens, str) and tokens.isdecimal():  # Templating tools put quotes on everything.
        tokens = int(tokens)
    if tokens is not None and not (type(tokens) is int and 1 <= tokens <= MOST_DRAFT_TOKENS):
        raise ValueError(
            f"num_speculative_tokens should be a whole number from 1 to {MOST_DRAFT_TOKENS}. "
            "For no drafts, use the method none"
        )
    return SpeculativeConfig.model_validate(
        given | {"method": method, "num_speculative_tokens": None if method == "none" else tokens}
    )


def _without_repeats(pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    """Keys may have hyphens or underscores, in either case, as those of a config file may."""
    settings = {}
    for key, value in pairs:
        if (name := str(key).lower().replace("-", "_")) in settings:
            raise ValueError(f"it has the key {name!r} twice. Keep one")
        settings[name] = value
    return settings
