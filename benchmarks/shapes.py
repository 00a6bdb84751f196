"""Checkpoints of random weights in other models' dimensions. A step's time does not depend on the weights' values."""

import json
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from worker.models.spec import describe
from worker.models.weights import decoder_plan

_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
SHAPES = {
    "qwen2.5-0.5b": ("Qwen2ForCausalLM", 896, 4864, 14, 2, 64, 151936),
    "qwen3-0.6b": ("Qwen3ForCausalLM", 1024, 3072, 16, 8, 128, 151936),
    "llama-3.2-1b": ("LlamaForCausalLM", 2048, 8192, 32, 8, 64, 128256),
}


def write_random_model(folder: Path, shape: str, layers: int) -> None:
    architecture, *sizes = SHAPES[shape]
    config = dict(zip(_KEYS, sizes, strict=True))
    config |= {"architectures": [architecture], "num_hidden_layers": layers, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    values = np.random.default_rng(0).normal(0, 0.02, 100_003).astype(bfloat16)  # repeated, to fill each tensor
    pieces = [piece for pieces in decoder_plan(describe(config), 0, 1).values() for piece in pieces]
    save_file({piece.name: np.resize(values, piece.shape) for piece in pieces}, folder / "model.safetensors")
