"""Loads a tokenizer.json, on either release line of `tokenizers`: Python 3.10 has no wheel of 1.0."""

from typing import Any

import tokenizers


def load_tokenizer(tokenizer_json: str) -> Any:
    """It neither pads nor truncates, whatever the file says. Use only the methods that both lines have."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(tokenizer_json)
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    tokenizers.set_max_threads(1)  # The other cores belong to the workers.
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()
