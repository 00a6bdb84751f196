"""Checkpoints of random weights in other models' dimensions. Only the routing of experts depends on the values."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from launcher.cli.bench.workloads import WORKLOADS
from worker.models.checkpoint import INDEX
from worker.models.decoder_plan import decoder_plan
from worker.models.spec import describe

_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
SHAPES = {  # The last entry says whether the output matrix is the embedding.
    "qwen2.5-0.5b": ("Qwen2ForCausalLM", 896, 4864, 14, 2, 64, 151936, True),
    "qwen3-0.6b": ("Qwen3ForCausalLM", 1024, 3072, 16, 8, 128, 151936, True),
    "llama-3.2-1b": ("LlamaForCausalLM", 2048, 8192, 32, 8, 64, 128256, True),
    "llama-3.1-8b": ("LlamaForCausalLM", 4096, 14336, 32, 8, 128, 128256, False),
    "qwen3-30b-a3b": ("Qwen3MoeForCausalLM", 2048, 6144, 32, 4, 128, 151936, False),
    "toy": ("LlamaForCausalLM", 128, 256, 4, 2, 32, 30000, False),
    "toy-experts": ("Qwen3MoeForCausalLM", 128, 256, 4, 2, 32, 30000, False),
}
_EXPERT_KEYS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
_EXPERTS = {"qwen3-30b-a3b": (128, 8, 768), "toy-experts": (8, 2, 64)}
_SHARDS = 8


def write_random_model(folder: Path, shape: str, layers: int) -> dict:
    """Returns its config."""
    architecture, *sizes, is_tied = SHAPES[shape]
    config = dict(zip(_KEYS, sizes, strict=True)) | {"max_position_embeddings": 32768}
    config |= {"architectures": [architecture], "num_hidden_layers": layers, "tie_word_embeddings": is_tied}
    if shape in _EXPERTS:
        config |= dict(zip(_EXPERT_KEYS, _EXPERTS[shape], strict=True)) | {"norm_topk_prob": True}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, config["vocab_size"])

    values = np.random.default_rng(0).normal(0, 0.02, 100_003).astype(bfloat16)  # repeated, to fill each tensor
    filled = cache(lambda shape: np.resize(values, shape))
    pieces = [piece for entry in decoder_plan(describe(config), 0, 1).values() for piece in entry.pieces]
    shards = {f"model-{i}.safetensors": {p.name: filled(p.shape) for p in pieces[i::_SHARDS]} for i in range(_SHARDS)}
    with ThreadPoolExecutor(_SHARDS) as threads:
        list(threads.map(lambda name: save_file(shards[name], folder / name), shards))
    (folder / INDEX).write_text(json.dumps({"weight_map": {each: name for name in shards for each in shards[name]}}))
    return config


def write_tokenizer(folder: Path, size: int) -> None:
    """Any word is one token. The workloads' words each have their own, or all their prompts would be the same."""
    sample = next(WORKLOADS["prefill"].bodies(random.Random(0), chat=False))["prompt"]
    known = sorted(set(sample.split()))
    words = [f"w{index}" for index in range(size - len(known))] + known
    model = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(words)}, "unk_token": "w0"}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "Whitespace"}}))
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }} {% endfor %}")
