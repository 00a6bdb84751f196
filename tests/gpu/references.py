"""The tiny text models in tests/data that have reference answers."""

import pytest

PLAIN_MODELS = ["tiny-llama", "tiny-qwen2", "tiny-qwen3", "tiny-ernie4_5"]
SPECIAL_MODELS = [
    *("tiny-ernie4_5_moe", "tiny-qwen3_moe", "tiny-mixtral", "tiny-granitemoe"),
    *("tiny-gemma3", "tiny-mistral", "tiny-qwen3-yarn"),
    *("tiny-gptq", "tiny-awq", "tiny-fp8", "tiny-w4a16", "tiny-w8a8"),
]
_USUAL = ("tiny-ernie4_5_moe", "tiny-gemma3", "tiny-gptq")  # The others are heavy where a CPU stands in for the card.
SPECIAL_CASES = [pytest.param(name, marks=[] if name in _USUAL else pytest.mark.heavy) for name in SPECIAL_MODELS]
