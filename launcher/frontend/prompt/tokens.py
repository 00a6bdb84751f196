"""From a prompt's text or ids to tokens that fit the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from launcher.frontend.errors import ContextOverflow, invalid
from launcher.frontend.model import ServedModel
from launcher.frontend.request import Options
from launcher.frontend.turns import stop_if_abandoned

MAX_COUNTED_TOKENS = 1 << 18  # or the context, if that is longer. A tokenizer's memory grows with its text.
_STRETCH_CHARACTERS = 64 << 10
_TOKENS_PER_CUT = 64  # far more than cutting a text in two adds to its tokens


def prompt_tokens(
    model: ServedModel, prompt: str | list[Any], param: str, options: Options, *, add_special_tokens: bool
) -> list[int]:
    """Truncated, if the options say so."""
    if (kept := options.truncate_prompt_tokens) is None:
        if isinstance(prompt, str):
            return tokenize(model, prompt, param, add_special_tokens=add_special_tokens)
        return _checked_ids(model, prompt, param)
    if kept < 0:
        kept = max(model.max_model_len - (options.max_tokens or 1), 1)
    with past_the_context(model) as roomy:
        tokens = prompt_tokens(roomy, prompt, param, Options(), add_special_tokens=add_special_tokens)
    if len(tokens) > kept:
        # As in transformers, what the tokenizer puts before every text stays.
        lead = model.vocabulary.encode("", add_special_tokens=add_special_tokens and isinstance(prompt, str)).ids
        lead = lead if len(lead) < kept and tokens[: len(lead)] == lead else []
        tokens = lead + tokens[len(lead) - kept :]
    return _checked_ids(model, tokens, param)


@contextmanager
def past_the_context(model: ServedModel) -> Iterator[ServedModel]:
    """The model with room for a prompt that is only to be counted or truncated."""
    most = max(MAX_COUNTED_TOKENS, model.max_model_len)
    try:
        yield replace(model, max_model_len=most + 1)
    except ContextOverflow as error:
        demand = f"'{error.param}' takes over {most} tokens, which is too many even to count"
        raise ContextOverflow(model.max_model_len, str(error.param), error.prompt_tokens, demand) from None


def check_length(model: ServedModel, length: int, param: str, qualifier: str = "") -> None:
    if length >= model.max_model_len:
        demand = f"'{param}' takes {qualifier}{length} tokens, which leaves none for an answer"
        raise ContextOverflow(model.max_model_len, param, length, demand)


def tokenize(
    model: ServedModel, text: str, param: str, *, add_special_tokens: bool, may_be_empty: bool = False
) -> list[int]:
    check_length(model, model.vocabulary.fewest_tokens(text), param, "at least ")
    _check_in_stretches(model, text, param)
    encoding = model.vocabulary.encode(text, add_special_tokens=add_special_tokens)
    check_length(model, len(encoding), param)  # before a Python object is made of each id
    return [] if may_be_empty and not len(encoding) else _checked_ids(model, encoding.ids, param)


def _check_in_stretches(model: ServedModel, text: str, param: str) -> None:
    """A tokenizer can take 200 bytes for each character, so a long text gets to it whole only if it may fit."""
    fewest = 0
    for end in range(_STRETCH_CHARACTERS, len(text), _STRETCH_CHARACTERS):
        stop_if_abandoned()
        stretch = model.vocabulary.encode(text[end - _STRETCH_CHARACTERS : end], add_special_tokens=False)
        fewest += len(stretch) - _TOKENS_PER_CUT
        check_length(model, fewest, param, "at least ")


def _checked_ids(model: ServedModel, token_ids: list[Any], param: str) -> list[int]:
    stop_if_abandoned()
    check_length(model, len(token_ids), param)
    if not token_ids:
        raise invalid(param, "it makes no tokens")
    check_token_ids(model, token_ids, param)
    return token_ids


def check_token_ids(model: ServedModel, token_ids: list[Any], param: str) -> None:
    if token_ids and (set(map(type, token_ids)) != {int} or min(token_ids) < 0 or max(token_ids) >= model.vocab_size):
        raise invalid(param, f"each token id must be an integer from 0 to {model.vocab_size - 1}")
