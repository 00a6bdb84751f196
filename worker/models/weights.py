"""One rank's weights: which slices of the checkpoint they are, and where each lies in the host's shared memory."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from worker.models.checkpoint import Checkpoint
from worker.models.spec import DecoderSpec
from worker.ops.interface import Linear, Ops
from worker.runner import RunnerContext

ALIGNMENT = 64  # a cache line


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


@dataclass(frozen=True)
class Piece:
    """A rank's part of one tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]  # in the checkpoint
    kept: tuple[range, ...]  # along each axis
    interleaved_head_dim: int = 0  # If set, reorder each head's rows so that rope pairs its halves, as the ops do.

    def read(self, checkpoint: Checkpoint) -> NDArray[Any]:
        values = checkpoint.read(self.name, self.shape)[tuple(slice(kept.start, kept.stop) for kept in self.kept)]
        if self.interleaved_head_dim:
            pairs = values.reshape(-1, self.interleaved_head_dim // 2, 2, *values.shape[1:])
            return pairs.swapaxes(1, 2).reshape(values.shape)
        return values


Plan = dict[str, list[Piece]]  # Each tensor of a rank is its pieces, one below another.


def load_weights(spec: DecoderSpec, ops: Ops, context: RunnerContext) -> Weights:
    """Map the weights. Only the first worker on a host to ask for them opens the checkpoint."""
    plan = _plan(spec, context.group.rank, context.group.size)
    shapes = {name: _shape(pieces) for name, pieces in plan.items()}
    sizes = [ops.matrix_bytes(*shape) if len(shape) == 2 else 4 * shape[0] for shape in shapes.values()]
    starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
    places = {name: slice(start, start + size) for name, start, size in zip(plan, starts, sizes, strict=False)}

    def fill(memory: NDArray[np.uint8]) -> None:
        with Checkpoint(context.model_path) as checkpoint:
            for name, pieces in plan.items():
                parts = [piece.read(checkpoint) for piece in pieces]
                values = np.concatenate(parts) if len(parts) > 1 else parts[0]
                if values.ndim == 2:
                    ops.write_matrix(values, memory[places[name]])
                else:
                    memory[places[name]].view(np.float32)[:] = values
                context.progress()

    memory = context.shared_weights(starts[-1], fill)

    def vector(name: str) -> Tensor:
        return paddle.from_dlpack(memory[places[name]].view(np.float32))

    def optional(name: str) -> Tensor | None:
        return vector(name) if name in plan else None

    def linear(name: str) -> Linear:
        outputs, inputs = shapes[name]
        return Linear(outputs, inputs, ops.map_matrix(outputs, inputs, memory[places[name]]), optional(f"{name}.bias"))

    layers = [
        Layer(
            attention_norm=vector(f"{index}.attention_norm"),
            qkv=linear(f"{index}.qkv"),
            head_norms=optional(f"{index}.head_norms"),
            output=linear(f"{index}.output"),
            mlp_norm=vector(f"{index}.mlp_norm"),
            gate=linear(f"{index}.gate"),
            up=linear(f"{index}.up"),
            down=linear(f"{index}.down"),
        )
        for index in range(spec.layers)
    ]
    embedding = linear("embedding")
    return Weights(embedding, layers, vector("final_norm"), embedding if spec.tied_embeddings else linear("lm_head"))


def _shape(pieces: list[Piece]) -> tuple[int, ...]:
    return (sum(len(piece.kept[0]) for piece in pieces), *map(len, pieces[0].kept[1:]))


def _plan(spec: DecoderSpec, rank: int, size: int) -> Plan:
    shard = spec.shard(rank, size)
    hidden, head_dim = spec.hidden_size, spec.head_dim
    query_width, kv_width = spec.query_heads * head_dim, spec.kv_heads * head_dim
    query_part = range(shard.query_heads.start * head_dim, shard.query_heads.stop * head_dim)
    kv_part = range(shard.kv_heads.start * head_dim, shard.kv_heads.stop * head_dim)
    interleaved = head_dim if spec.interleaved_rope else 0
    plan: Plan = {}

    def whole(module: str, length: int) -> Piece:
        return Piece(f"{module}.weight", (length,), (range(length),))

    def some_outputs(module: str, outputs: int, kept: range, interleaved_head_dim: int = 0) -> Piece:
        return Piece(f"{module}.weight", (outputs, hidden), (kept, range(hidden)), interleaved_head_dim)

    def some_inputs(module: str, inputs: int, kept: range) -> Piece:
        return Piece(f"{module}.weight", (hidden, inputs), (range(hidden), kept))

    def add_linear(name: str, has_bias: bool, *pieces: Piece) -> None:
        plan[name] = list(pieces)
        if has_bias:
            plan[f"{name}.bias"] = [
                Piece(p.name.removesuffix("weight") + "bias", p.shape[:1], p.kept[:1], p.interleaved_head_dim)
                for p in pieces
            ]

    plan["embedding"] = [some_outputs("model.embed_tokens", spec.vocab_size, shard.vocab)]
    for index in range(spec.layers):
        layer = f"model.layers.{index}"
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
    plan["final_norm"] = [whole("model.norm", hidden)]
    if not spec.tied_embeddings:
        plan["lm_head"] = [some_outputs("lm_head", spec.vocab_size, shard.vocab)]
    return plan
