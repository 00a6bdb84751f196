"""The tiny text models in tests/data that have reference answers."""

PLAIN_MODELS = ["tiny-llama", "tiny-qwen2", "tiny-qwen3", "tiny-ernie4_5"]
SPECIAL_MODELS = [
    *("tiny-ernie4_5_moe", "tiny-qwen3_moe", "tiny-mixtral", "tiny-granitemoe"),
    *("tiny-gemma3", "tiny-mistral", "tiny-qwen3-yarn"),
    *("tiny-gptq", "tiny-awq", "tiny-fp8", "tiny-w4a16", "tiny-w8a8"),
]
