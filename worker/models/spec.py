"""What a `config.json` describes, and how it divides among ranks. The launcher uses this, so it needs no Paddle."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ipc.errors import Refused
from ipc.kv import KVShape
from worker.models.fields import Config, count, positive, section, without_nulls

KV_LAYOUT = "bfloat16-pairs16"  # The order within a tile is set out in worker/ops/layout.py.
HEAD_DIM_MULTIPLE = 16
LM_HEAD = "lm_head.weight"
FOUND_TIES = "paddock_found_ties"  # Not of config.json: see `with_found_ties` in checkpoint.py.


@dataclass(frozen=True)
class Family:
    """How an architecture differs from the common decoder."""

    defaults: Config  # for the keys that a config.json may omit
    qkv_bias: str | bool  # the config key that turns a bias on, or the fixed answer
    output_bias: str | bool
    mlp_bias: str | bool
    qk_norm: bool = False
    interleaved_rope: bool = False  # Rope turns neighbouring elements of a head, not its two halves.
    grid_rope: bool = False  # `mrope_section` shares a head's pairs among a token's time, row and column.
    prefix: str = "model"  # of the decoder's tensors' names
    vision: str | None = None  # the folder beside this file that has the model's preprocess.py and tower.py


FAMILIES = {
    "LlamaForCausalLM": Family({"max_position_embeddings": 2048}, "attention_bias", "attention_bias", "mlp_bias"),
    "Qwen2ForCausalLM": Family({"max_position_embeddings": 32768}, True, False, False),
    "Qwen3ForCausalLM": Family(
        {"max_position_embeddings": 32768, "head_dim": 128}, "attention_bias", "attention_bias", False, qk_norm=True
    ),
    "Ernie4_5ForCausalLM": Family(
        {
            "max_position_embeddings": 131072,
            "head_dim": 128,
            "num_key_value_heads": 2,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
            "tie_word_embeddings": True,
        },
        "use_bias",
        "use_bias",
        "use_bias",
        interleaved_rope=True,
    ),
}
FAMILIES["Ernie4_5_ForCausalLM"] = FAMILIES["Ernie4_5ForCausalLM"]  # the first -PT releases' spelling
FAMILIES["Idefics3ForConditionalGeneration"] = replace(
    FAMILIES["LlamaForCausalLM"], prefix="model.text_model", vision="smolvlm"
)
FAMILIES["PaddleOCRVLForConditionalGeneration"] = replace(
    FAMILIES["Ernie4_5ForCausalLM"], interleaved_rope=False, grid_rope=True, vision="paddleocr_vl"
)
COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "tie_word_embeddings": False}

# Options that change a model's answers, each with a test for the values that the decoder implements.
IMPLEMENTED: dict[str, Callable[[Any], bool]] = {
    "quantization_config": lambda value: not value,
    "compression_config": lambda value: not value,
    "hidden_act": lambda value: value in ("silu", "swish"),
    "use_sliding_window": lambda value: not value,
    "layer_types": lambda value: isinstance(value, list) and all(kind == "full_attention" for kind in value),
    "partial_rotary_factor": lambda value: bool(value == 1),
    "rope_interleaved": lambda value: not value,
    "dual_chunk_attention_config": lambda value: not value,
    "attn_logit_softcapping": lambda value: not value,
    "final_logit_softcapping": lambda value: not value,
    "num_experts": lambda value: not value,
    "num_local_experts": lambda value: not value,
    "moe_num_experts": lambda value: not value,
}


@dataclass(frozen=True)
class Shard:
    """One rank's part of each dimension that is split."""

    query_heads: range
    kv_heads: range  # Each serves an equal run of `query_heads`.
    intermediate: range
    vocab: range


@dataclass(frozen=True)
class DecoderSpec:
    architecture: str
    layers: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_position_embeddings: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]  # radians per position, for each of a head's pairs
    rope_axes: tuple[int, ...]  # which of a token's time, row and column turns each pair
    interleaved_rope: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    embedding_tensor: str
    prefix: str
    vision: str | None

    def check_tensor_parallel(self, size: int) -> None:
        if not 1 <= size <= self.query_heads:
            raise Refused(
                f"A tensor-parallel size of {size} is impossible: the model has {self.query_heads} attention heads "
                f"and each rank needs one, so choose a size from 1 to {self.query_heads}."
            )

    def shard(self, rank: int, size: int) -> Shard:
        self.check_tensor_parallel(size)
        group = self.query_heads // self.kv_heads
        if size <= self.kv_heads:
            kv_heads = split(range(self.kv_heads), size)[rank]
            query_heads = range(kv_heads.start * group, kv_heads.stop * group)
        else:  # Several ranks keep copies of one KV head, and divide its query heads.
            head, ranks = next((h, r) for h, r in enumerate(split(range(size), self.kv_heads)) if rank in r)
            kv_heads = range(head, head + 1)
            query_heads = split(range(head * group, (head + 1) * group), len(ranks))[rank - ranks.start]
        intermediate = split(range(self.intermediate_size), size)[rank]
        return Shard(query_heads, kv_heads, intermediate, split(range(self.vocab_size), size)[rank])

    def kv_shape(self, rank: int, size: int) -> KVShape:
        heads = self.shard(rank, size).kv_heads
        return KVShape(self.layers, self.kv_heads, heads.start, len(heads), 2 * self.head_dim, KV_LAYOUT)


def split(whole: range, parts: int) -> list[range]:
    """Consecutive runs whose lengths differ by at most one, the longer first."""
    length, longer = divmod(len(whole), parts)
    edges = [part * length + min(part, longer) for part in range(parts + 1)]
    return [whole[edges[part] : edges[part + 1]] for part in range(parts)]


def describe(config: Config) -> DecoderSpec:
    """Read a config.json's content, or refuse it."""
    architecture = _architecture(config)
    family = FAMILIES[architecture]
    ties_outside = config.get("tie_word_embeddings")  # An image model may say so on either level.
    config = COMMON_DEFAULTS | family.defaults | without_nulls(config) | section(config, "text_config")
    _refuse_unimplemented(config)

    hidden_size, query_heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    config = {"num_key_value_heads": query_heads, "head_dim": hidden_size // query_heads} | config
    kv_heads, head_dim = count(config, "num_key_value_heads"), count(config, "head_dim")
    if query_heads % kv_heads:
        raise Refused(
            f"config.json's num_key_value_heads ({kv_heads}) must divide num_attention_heads ({query_heads})."
        )
    if head_dim % HEAD_DIM_MULTIPLE:
        raise Refused(f"A head_dim of {head_dim} is not implemented: it must be a multiple of {HEAD_DIM_MULTIPLE}.")

    # Older configs have rope_theta beside rope_scaling. Newer ones have both in rope_parameters.
    rope = {"rope_theta": config["rope_theta"]} | section(config, "rope_parameters") | section(config, "rope_scaling")
    _refuse_unimplemented(rope)

    def has(bias: str | bool) -> bool:
        return bias if isinstance(bias, bool) else bool(config.get(bias))

    return DecoderSpec(
        architecture=architecture,
        layers=count(config, "num_hidden_layers"),
        hidden_size=hidden_size,
        intermediate_size=count(config, "intermediate_size"),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=count(config, "vocab_size"),
        max_position_embeddings=count(config, "max_position_embeddings"),
        norm_epsilon=positive(config, "rms_norm_eps"),
        rope_frequencies=_rope_frequencies(rope, head_dim),
        rope_axes=_rope_axes(rope, head_dim, family.grid_rope),
        interleaved_rope=family.interleaved_rope,
        qk_norm=family.qk_norm,
        qkv_bias=has(family.qkv_bias),
        output_bias=has(family.output_bias),
        mlp_bias=has(family.mlp_bias),
        tied_embeddings=bool(ties_outside or config["tie_word_embeddings"]) and config.get(FOUND_TIES) != "none",
        embedding_tensor=LM_HEAD if config.get(FOUND_TIES) == "in lm_head" else f"{family.prefix}.embed_tokens.weight",
        prefix=family.prefix,
        vision=family.vision,
    )


def vision_folder(config: Config) -> str | None:
    """None unless the architecture is one that takes images. It refuses nothing, so it serves custom runners too."""
    family = FAMILIES.get(_named_architecture(config))
    return family.vision if family else None


def _named_architecture(config: Config) -> str:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    # Sharded training renames the class, and the first conversions of Llama spelt it LLaMA.
    return next((known for known in FAMILIES if known.lower() == name.removeprefix("FSDP").lower()), name)


def _architecture(config: Config) -> str:
    name = _named_architecture(config)
    if name not in FAMILIES:
        problem = f"The architecture {name} is not implemented" if name else "config.json names no architectures"
        raise Refused(f"{problem}: Paddock runs {', '.join(FAMILIES)}, or your own class given to --runner.")
    return name


def _refuse_unimplemented(config: Config) -> None:
    unimplemented = [key for key, implemented in IMPLEMENTED.items() if key in config and not implemented(config[key])]
    # Qwen's configs give a window's size even when use_sliding_window turns it off.
    if config.get("sliding_window") and "use_sliding_window" not in config:
        unimplemented.append("sliding_window")
    if unimplemented:
        key = unimplemented[0]
        raise Refused(f"config.json sets {key} to {config[key]!r:.80}, which is not implemented.")


def _rope_axes(rope: Config, head_dim: int, grid_rope: bool) -> tuple[int, ...]:
    pairs = head_dim // 2
    if not grid_rope:
        if "mrope_section" in rope:
            raise Refused("config.json sets mrope_section, which is not implemented.")
        return (0,) * pairs
    match rope.get("mrope_section", [16, 24, 24]):
        case [int(time), int(row), int(column)] if time + row + column == pairs and min(time, row, column) >= 0:
            return (0,) * time + (1,) * row + (2,) * column
        case other:
            raise Refused(
                f"config.json's mrope_section must be three counts that add up to {pairs}, not {other!r:.80}."
            )


def _rope_frequencies(rope: Config, head_dim: int) -> tuple[float, ...]:
    theta = positive(rope, "rope_theta")
    frequencies = [theta ** (-2 * pair / head_dim) for pair in range(head_dim // 2)]
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return tuple(frequencies)
        case "linear":
            return tuple(frequency / positive(rope, "factor") for frequency in frequencies)
        case "llama3":
            return tuple(_llama3_frequency(frequency, rope) for frequency in frequencies)
        case other:
            raise Refused(f"The rope_type {other!r} is not implemented: Paddock has default, linear and llama3.")


def _llama3_frequency(frequency: float, rope: Config) -> float:
    """Slow the pairs that turned few times over the training context, keep the fast ones, and blend between."""
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    turns = positive(rope, "original_max_position_embeddings") * frequency / math.tau
    kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / positive(rope, "factor"))
