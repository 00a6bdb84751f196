"""Loads a tokenizer.json, on either release line of `tokenizers`: Python 3.10 has no wheel of 1.0."""

from typing import Any

import tokenizers

_IS_BEFORE_1 = tokenizers.__version__.startswith("0.")


def load_tokenizer(tokenizer_json: str) -> Any:
    """It neither pads nor truncates, whatever the file says. Use only the methods that both lines have."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(tokenizer_json)
    if _IS_BEFORE_1:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    tokenizers.set_max_threads(1)  # The other cores belong to the workers.
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()


def special_ids(tokenizer: Any) -> frozenset[int]:
    added = tokenizer.get_added_tokens_decoder() if _IS_BEFORE_1 else tokenizer.added_tokens
    return frozenset(token_id for token_id, token in added.items() if token.special)
