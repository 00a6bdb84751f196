"""One rank's part of the decoder's weights."""

from dataclasses import dataclass

from paddle import Tensor

from worker.models.spec import DecoderSpec
from worker.models.stored import Piece, Plan, Stored, with_bias
from worker.ops.interface import Linear


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: Tensor | None
    output: Linear
    mlp_norm: Tensor
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: Linear
    layers: list[Layer]
    final_norm: Tensor
    lm_head: Linear


def decoder_weights(spec: DecoderSpec, stored: Stored) -> Weights:
    vectors, linears = stored.vectors, stored.linears
    layers = [
        Layer(
            attention_norm=vectors[f"{index}.attention_norm"],
            qkv=linears[f"{index}.qkv"],
            head_norms=vectors.get(f"{index}.head_norms"),
            output=linears[f"{index}.output"],
            mlp_norm=vectors[f"{index}.mlp_norm"],
            gate=linears[f"{index}.gate"],
            up=linears[f"{index}.up"],
            down=linears[f"{index}.down"],
        )
        for index in range(spec.layers)
    ]
    lm_head = linears["embedding" if spec.tied_embeddings else "lm_head"]
    return Weights(linears["embedding"], layers, vectors["final_norm"], lm_head)


def decoder_plan(spec: DecoderSpec, rank: int, size: int) -> Plan:
    shard = spec.shard(rank, size)
    hidden, head_dim = spec.hidden_size, spec.head_dim
    query_width, kv_width = spec.query_heads * head_dim, spec.kv_heads * head_dim
    query_part = range(shard.query_heads.start * head_dim, shard.query_heads.stop * head_dim)
    kv_part = range(shard.kv_heads.start * head_dim, shard.kv_heads.stop * head_dim)
    interleaved = head_dim if spec.interleaved_rope else 0
    plan: Plan = {}

    def whole(module: str, length: int) -> Piece:
        return Piece.whole(f"{module}.weight", length)

    def some_outputs(module: str, outputs: int, kept: range, interleaved_head_dim: int = 0) -> Piece:
        return Piece(f"{module}.weight", (outputs, hidden), (kept, range(hidden)), interleaved_head_dim)

    def some_inputs(module: str, inputs: int, kept: range) -> Piece:
        return Piece(f"{module}.weight", (hidden, inputs), (range(hidden), kept))

    def add_linear(name: str, has_bias: bool, *pieces: Piece) -> None:
        plan.update(with_bias(name, *pieces) if has_bias else {name: list(pieces)})

    plan["embedding"] = [some_outputs(spec.embedding_tensor.removesuffix(".weight"), spec.vocab_size, shard.vocab)]
    for index in range(spec.layers):
        layer = f"{spec.prefix}.layers.{index}"
        attention, mlp, width = f"{layer}.self_attn", f"{layer}.mlp", spec.intermediate_size
        plan[f"{index}.attention_norm"] = [whole(f"{layer}.input_layernorm", hidden)]
        add_linear(
            f"{index}.qkv",
            spec.qkv_bias,
            some_outputs(f"{attention}.q_proj", query_width, query_part, interleaved),
            some_outputs(f"{attention}.k_proj", kv_width, kv_part, interleaved),
            some_outputs(f"{attention}.v_proj", kv_width, kv_part),
        )
        if spec.qk_norm:
            plan[f"{index}.head_norms"] = [whole(f"{attention}.{name}", head_dim) for name in ("q_norm", "k_norm")]
        # The ranks' outputs of o_proj and down_proj are summed, so only one of them adds the bias.
        output = some_inputs(f"{attention}.o_proj", query_width, query_part)
        add_linear(f"{index}.output", spec.output_bias and rank == 0, output)
        plan[f"{index}.mlp_norm"] = [whole(f"{layer}.post_attention_layernorm", hidden)]
        add_linear(f"{index}.gate", spec.mlp_bias, some_outputs(f"{mlp}.gate_proj", width, shard.intermediate))
        add_linear(f"{index}.up", spec.mlp_bias, some_outputs(f"{mlp}.up_proj", width, shard.intermediate))
        down = some_inputs(f"{mlp}.down_proj", width, shard.intermediate)
        add_linear(f"{index}.down", spec.mlp_bias and rank == 0, down)
    plan["final_norm"] = [whole(f"{spec.prefix}.norm", hidden)]
    if not spec.tied_embeddings:
        plan["lm_head"] = [some_outputs("lm_head", spec.vocab_size, shard.vocab)]
    return plan
