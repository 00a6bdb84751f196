"""The architectures that the one decoder runs. Each is a row of data."""

from dataclasses import dataclass, replace
from typing import Literal

from worker.models.fields import Config

BLOCKS = ("block_sparse_moe", "mlp")  # what a layer may call its mixture of experts


@dataclass(frozen=True)
class ExpertLayout:
    """Where a family's config and checkpoint have its experts. Tensors' names follow the layer's."""

    count_keys: tuple[str, ...]  # The first that the config has counts.
    width_key: str
    router: str
    gate: str  # These three have {} for the expert's number, unless one tensor holds all the experts.
    up: str  # If it is the gate's tensor, it is that tensor's second half.
    down: str
    chosen_key: str = "num_experts_per_tok"
    interval_key: str | None = None  # Only every so many layers is sparse.
    renormalise: str | bool = True  # whether the chosen experts' weights are divided by their sum
    choice_bias: str | None = None
    shared: str | None = None  # a dense MLP that every token takes beside its experts

    def as_linears(self, block: str) -> "ExpertLayout":
        """Quantizing tools take any family's experts apart into linear layers, and save those in one of BLOCKS."""
        gate, up, down = (f"{block}.experts.{{}}.{name}_proj" for name in ("gate", "up", "down"))
        return replace(self, router=f"{block}.{self.router.partition('.')[2]}", gate=gate, up=up, down=down)


@dataclass(frozen=True)
class Family:
    """How an architecture differs from the common decoder. A `str | bool` is a config key, or the fixed answer."""

    defaults: Config  # for the keys that a config.json may omit
    qkv_bias: str | bool = False
    output_bias: str | bool = False
    mlp_bias: str | bool = False  # Routed experts have none.
    lm_head_bias: str | bool = False
    qk_norm: bool = False
    post_norms: bool = False  # What each branch gives is normalised too, before it joins the residual stream.
    norm_shift: float = 0  # Norms multiply by their weights plus this.
    activation_key: str = "hidden_act"
    scaling: Literal["none", "multipliers", "gemma"] = "none"  # See `_scales` in spec.py.
    windows: Literal["none", "all", "switched", "later", "pattern"] = "none"  # See `_sliding_layers` in spec.py.
    interleaved_rope: bool = False  # Rope turns neighbouring elements of a head, not its two halves.
    grid_rope: bool = False  # `mrope_section` shares a head's pairs among a token's time, row and column.
    experts: ExpertLayout | None = None
    prefix: str = "model"  # of the decoder's tensors' names
    vision: str | None = None  # the folder beside this file that has the model's preprocess.py and tower.py


COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "tie_word_embeddings": False, "hidden_act": "silu"}

_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_ERNIE_DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}
_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")

_LLAMA = Family({"max_position_embeddings": 2048}, "attention_bias", "attention_bias", "mlp_bias")
_QWEN3 = Family(_QWEN_DEFAULTS | {"head_dim": 128}, "attention_bias", "attention_bias", qk_norm=True, windows="later")
_ERNIE = Family(
    _ERNIE_DEFAULTS | {"head_dim": 128, "num_key_value_heads": 2},
    "use_bias",
    "use_bias",
    "use_bias",
    interleaved_rope=True,
)
_MISTRAL = Family({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}, windows="all")
_GRANITE = replace(_LLAMA, defaults=_LLAMA.defaults | dict.fromkeys(_MULTIPLIERS, 1.0), scaling="multipliers")
_QWEN_EXPERTS = ExpertLayout(
    count_keys=("num_local_experts", "num_experts"),
    width_key="moe_intermediate_size",
    router="mlp.gate",
    gate="mlp.experts.{}.gate_proj",
    up="mlp.experts.{}.up_proj",
    down="mlp.experts.{}.down_proj",
    interval_key="decoder_sparse_step",
    renormalise="norm_topk_prob",
)

FAMILIES = {
    "LlamaForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": Family(_QWEN_DEFAULTS, qkv_bias=True, windows="later"),
    "Qwen3ForCausalLM": _QWEN3,
    "Ernie4_5ForCausalLM": _ERNIE,
    "Ernie4_5_ForCausalLM": _ERNIE,  # the first -PT releases' spelling
    "MistralForCausalLM": _MISTRAL,
    "GraniteForCausalLM": _GRANITE,
    "Gemma3ForCausalLM": Family(
        {
            "max_position_embeddings": 131072,
            "head_dim": 256,
            "num_key_value_heads": 4,
            "vocab_size": 262208,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 256,
            "rope_theta": 1000000.0,
            "rope_local_base_freq": 10000.0,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "tie_word_embeddings": True,
        },
        "attention_bias",
        "attention_bias",
        qk_norm=True,
        post_norms=True,
        norm_shift=1,
        activation_key="hidden_activation",
        scaling="gemma",
        windows="pattern",
    ),
    "Qwen3MoeForCausalLM": replace(
        _QWEN3,
        defaults=_QWEN_DEFAULTS | {"num_key_value_heads": 4, "decoder_sparse_step": 1},
        windows="switched",
        experts=_QWEN_EXPERTS,
    ),
    "Ernie4_5_MoeForCausalLM": replace(
        _ERNIE,
        defaults=_ERNIE_DEFAULTS
        | {
            "num_key_value_heads": 4,
            "moe_num_shared_experts": 0,  # Transformers always writes the key, and 300B-A47B omits it to mean none.
            "moe_layer_start_index": 1,
            "moe_layer_interval": 1,
            "moe_norm_min": 1e-12,
        },
        lm_head_bias="use_bias",
        experts=replace(
            _QWEN_EXPERTS,
            count_keys=("moe_num_experts",),
            chosen_key="moe_k",
            interval_key="moe_layer_interval",
            renormalise=True,
            choice_bias="mlp.moe_statics.e_score_correction_bias",
            shared="mlp.shared_experts",
        ),
    ),
    "MixtralForCausalLM": replace(
        _MISTRAL,
        defaults=_MISTRAL.defaults | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1000000.0},
        experts=ExpertLayout(
            count_keys=("num_local_experts", "num_experts"),
            width_key="intermediate_size",
            router="block_sparse_moe.gate",
            gate="block_sparse_moe.experts.{}.w1",
            up="block_sparse_moe.experts.{}.w3",
            down="block_sparse_moe.experts.{}.w2",
        ),
    ),
    "GraniteMoeForCausalLM": replace(
        _GRANITE,
        experts=ExpertLayout(
            count_keys=("num_local_experts",),
            width_key="intermediate_size",
            router="block_sparse_moe.router.layer",
            gate="block_sparse_moe.input_linear",
            up="block_sparse_moe.input_linear",
            down="block_sparse_moe.output_linear",
        ),
    ),
    "Idefics3ForConditionalGeneration": replace(_LLAMA, prefix="model.text_model", vision="smolvlm"),
    "PaddleOCRVLForConditionalGeneration": replace(
        _ERNIE, interleaved_rope=False, grid_rope=True, vision="paddleocr_vl"
    ),
}
