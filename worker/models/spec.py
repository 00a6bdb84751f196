"""What a `config.json` describes, and how it divides among ranks. The launcher uses this, so it needs no Paddle."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from ipc.errors import Refused
from ipc.kv import KVShape
from worker.models.expert_spec import ExpertSpec, read_experts
from worker.models.families import COMMON_DEFAULTS, FAMILIES, Family
from worker.models.fields import Config, count, is_on, positive, section, without_nulls
from worker.models.rope import Rope, read_rope
from worker.models.schemes import Quantization, read_quantization

KV_LAYOUT = "bfloat16-pairs16"  # The order within a tile is set out in worker/ops/layout.py.
HEAD_DIM_MULTIPLE = 16
LM_HEAD = "lm_head.weight"
FOUND_TIES = "paddock_found_ties"  # a note that findings.py adds to the config
_MLP_UNIT = 32  # Ranks take whole units of an MLP's width, so that a quantized part needs no padding.
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}

# Options that change a model's answers, each with a test for the values that the decoder implements.
IMPLEMENTED: dict[str, Callable[[Any], bool]] = {
    "partial_rotary_factor": lambda value: bool(value == 1),
    "rope_interleaved": lambda value: not value,
    "dual_chunk_attention_config": lambda value: not value,
    "attn_logit_softcapping": lambda value: not value,
    "final_logit_softcapping": lambda value: not value,
    "use_bidirectional_attention": lambda value: not value,
}


@dataclass(frozen=True)
class Shard:
    """One rank's part of each dimension that is split."""

    query_heads: range
    kv_heads: range  # Each serves an equal run of `query_heads`.
    vocab: range


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    scores: float = 1.0  # beside the usual one over the root of head_dim
    branches: float = 1.0  # what attention and the MLP add to the residual stream
    logits: float = 1.0


@dataclass(frozen=True)
class DecoderSpec:
    family: Family
    layers: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_position_embeddings: int
    norm_epsilon: float
    activation: Literal["silu", "gelu_tanh"]
    window: int  # the positions that a sliding layer's token sees, or 0 if no layer slides
    sliding_layers: frozenset[int]
    rope: Rope
    sliding_rope: Rope
    embedding_scale: float
    logits_scale: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    lm_head_bias: bool
    tied_embeddings: bool
    embedding_tensor: str
    experts: ExpertSpec | None
    quantization: Quantization | None

    def dense_width(self, layer: int) -> int:
        """Of the MLP that all of a layer's tokens take, or 0 if it has only experts."""
        return self.experts.shared_width if self.experts and layer in self.experts.layers else self.intermediate_size

    def check_tensor_parallel(self, size: int) -> None:
        if not 1 <= size <= self.query_heads:
            raise Refused(
                f"A tensor-parallel size of {size} is impossible: the model has {self.query_heads} attention heads "
                f"and each rank needs one, so choose a size from 1 to {self.query_heads}."
            )
        if size > (width := min(self.intermediate_size, self.experts.width if self.experts else size)):
            raise Refused(f"A tensor-parallel size of {size} is impossible: the model has an MLP only {width} wide.")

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
        return Shard(query_heads, kv_heads, split(range(self.vocab_size), size)[rank])

    def kv_shape(self, rank: int, size: int) -> KVShape:
        heads = self.shard(rank, size).kv_heads
        return KVShape(self.layers, self.kv_heads, heads.start, len(heads), 2 * self.head_dim, KV_LAYOUT)


def split(whole: range, parts: int) -> list[range]:
    """Consecutive runs whose lengths differ by at most one, the longer first."""
    length, longer = divmod(len(whole), parts)
    edges = [part * length + min(part, longer) for part in range(parts + 1)]
    return [whole[edges[part] : edges[part + 1]] for part in range(parts)]


def mlp_part(width: int, rank: int, size: int) -> range:
    """A rank's part of an MLP's width. Each expert is divided so too, which keeps the ranks equally busy."""
    unit = _MLP_UNIT if width >= size * _MLP_UNIT else 1
    units = split(range(math.ceil(width / unit)), size)[rank]
    return range(units.start * unit, min(units.stop * unit, width))


def describe(config: Config) -> DecoderSpec:
    """Read a config.json's content, or refuse it."""
    family = FAMILIES[_architecture(config)]
    ties_outside = config.get("tie_word_embeddings")  # An image model may say so on either level.
    no_window = {"sliding_window": None} if config.get("sliding_window", 0) is None else {}  # not the default one
    config = COMMON_DEFAULTS | family.defaults | no_window | without_nulls(config) | section(config, "text_config")
    for key, implemented in IMPLEMENTED.items():
        if key in config and not implemented(config[key]):
            raise _unimplemented(config, key)
    if str(config[family.activation_key]) not in _ACTIVATIONS:
        raise _unimplemented(config, family.activation_key)

    hidden_size, query_heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    config = {"num_key_value_heads": query_heads, "head_dim": hidden_size // query_heads} | config
    kv_heads, head_dim = count(config, "num_key_value_heads"), count(config, "head_dim")
    if query_heads % kv_heads:
        raise Refused(
            f"config.json's num_key_value_heads ({kv_heads}) must divide num_attention_heads ({query_heads})."
        )
    if head_dim % HEAD_DIM_MULTIPLE:
        raise Refused(f"A head_dim of {head_dim} is not implemented: it must be a multiple of {HEAD_DIM_MULTIPLE}.")

    layers, scales = count(config, "num_hidden_layers"), _scales(config, family)
    sliding_layers = _sliding_layers(config, family, layers)
    # No op knows these scales. Rope carries that of the scores. And the residual stream is kept divided by that of the
    # branches, which the norms cannot tell once their epsilon is divided too.
    ropes = [read_rope(config, head_dim, family.grid_rope, slides=slides) for slides in (False, True)]
    rope, sliding_rope = (replace(each, gain=each.gain * scales.scores**0.5) for each in ropes)
    return DecoderSpec(
        family=family,
        layers=layers,
        hidden_size=hidden_size,
        intermediate_size=count(config, "intermediate_size"),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=count(config, "vocab_size"),
        max_position_embeddings=max(count(config, "max_position_embeddings"), rope.reach),
        norm_epsilon=positive(config, "rms_norm_eps") / scales.branches**2,
        activation=_ACTIVATIONS[str(config[family.activation_key])],
        window=min(count(config, "sliding_window"), 2**31 - 1) if sliding_layers else 0,
        sliding_layers=sliding_layers,
        rope=rope,
        sliding_rope=sliding_rope,
        embedding_scale=scales.embedding / scales.branches,
        logits_scale=scales.logits,
        qkv_bias=is_on(config, family.qkv_bias),
        output_bias=is_on(config, family.output_bias),
        mlp_bias=is_on(config, family.mlp_bias),
        lm_head_bias=is_on(config, family.lm_head_bias),
        tied_embeddings=bool(ties_outside or config["tie_word_embeddings"]) and config.get(FOUND_TIES) != "none",
        embedding_tensor=LM_HEAD if config.get(FOUND_TIES) == "in lm_head" else f"{family.prefix}.embed_tokens.weight",
        experts=read_experts(config, family.experts, layers),
        quantization=read_quantization(config),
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


def _unimplemented(config: Config, key: str) -> Refused:
    return Refused(f"config.json sets {key} to {config[key]!r:.80}, which is not implemented.")


def _scales(config: Config, family: Family) -> Scales:
    if family.scaling == "gemma":
        return Scales(
            config["hidden_size"] ** 0.5, (config["head_dim"] / positive(config, "query_pre_attn_scalar")) ** 0.5
        )
    if family.scaling == "multipliers":
        return Scales(
            embedding=positive(config, "embedding_multiplier"),
            scores=positive(config, "attention_multiplier") * config["head_dim"] ** 0.5,
            branches=positive(config, "residual_multiplier"),
            logits=1 / positive(config, "logits_scaling"),
        )
    return Scales()


def _sliding_layers(config: Config, family: Family, layers: int) -> frozenset[int]:
    """`layer_types` decides. Without it, the family's rule does."""
    # Qwen's configs give a window's size even when use_sliding_window turns it off.
    is_switched = family.windows in ("switched", "later") or (
        family.windows == "none" and "use_sliding_window" in config
    )
    has_window = bool(config.get("sliding_window") and (config.get("use_sliding_window") or not is_switched))
    if family.windows == "none" and (has_window or config.get("use_sliding_window")):
        raise _unimplemented(config, "use_sliding_window" if is_switched else "sliding_window")
    if (kinds := config.get("layer_types")) is not None:
        known = ["full_attention", "sliding_attention"] if has_window else ["full_attention"]
        if not isinstance(kinds, list) or any(kind not in known for kind in kinds):
            raise _unimplemented(config, "layer_types")
        if "sliding_attention" in kinds and len(kinds) != layers:
            raise Refused(f"config.json's layer_types has {len(kinds)} entries, but the model has {layers} layers.")
        return frozenset(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
    if not has_window:
        return frozenset()
    if family.windows == "pattern":
        return frozenset(index for index in range(layers) if (index + 1) % count(config, "sliding_window_pattern"))
    return frozenset(range(count(config, "max_window_layers", least=0) if family.windows == "later" else 0, layers))
