"""One rank's part of the decoder's weights, as decoder_plan.py names them."""

from dataclasses import dataclass

from paddle import Tensor

from worker.models.spec import DecoderSpec
from worker.models.stored import Stored
from worker.ops.interface import Experts, Linear, Mlp


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: Tensor | None
    slides: bool
    output: Linear
    attention_post_norm: Tensor | None
    mlp_norm: Tensor
    dense: Mlp | None  # A layer with shared experts has both.
    experts: Experts | None
    mlp_post_norm: Tensor | None


@dataclass(frozen=True)
class Weights:
    embedding: Linear
    layers: list[Layer]
    final_norm: Tensor
    lm_head: Linear


def decoder_weights(spec: DecoderSpec, stored: Stored) -> Weights:
    vectors, linears = stored.vectors, stored.linears

    def mlp(name: str) -> Mlp:
        return Mlp(linears[f"{name}.gate"], linears[f"{name}.up"], linears[f"{name}.down"])

    def experts(index: int) -> Experts | None:
        if not spec.experts or index not in spec.experts.layers:
            return None
        name, each = f"{index}.experts", spec.experts
        router, choice_bias = vectors[f"{name}.router"], vectors.get(f"{name}.choice_bias")
        return Experts(each.count, each.chosen, router, choice_bias, each.least_sum, mlp(name))

    layers = [
        Layer(
            attention_norm=vectors[f"{index}.attention_norm"],
            qkv=linears[f"{index}.qkv"],
            head_norms=vectors.get(f"{index}.head_norms"),
            slides=index in spec.sliding_layers,
            output=linears[f"{index}.output"],
            attention_post_norm=vectors.get(f"{index}.attention_post_norm"),
            mlp_norm=vectors[f"{index}.mlp_norm"],
            dense=mlp(f"{index}.dense") if spec.dense_width(index) else None,
            experts=experts(index),
            mlp_post_norm=vectors.get(f"{index}.mlp_post_norm"),
        )
        for index in range(spec.layers)
    ]
    lm_head = linears["embedding" if spec.tied_embeddings else "lm_head"]
    return Weights(linears["embedding"], layers, vectors["final_norm"], lm_head)
