"""Which tensors a vision tower has. The launcher counts their bytes, so this needs no Paddle."""

from importlib import import_module

from worker.models.encoder_spec import EncoderSpec
from worker.models.fields import Config
from worker.models.plan import Piece, Plan, unquantized, with_bias


def tower_plan(folder: str, outputs: int, config: Config) -> Plan:
    """Each model's plan.py has a `make_plan`, which takes the config and the decoder's hidden size."""
    plan: Plan = import_module(f"worker.models.{folder}.plan").make_plan(config, outputs)
    return plan


def encoder_plan(spec: EncoderSpec, prefix: str) -> Plan:
    hidden, wide, patch = spec.hidden_size, spec.intermediate_size, spec.patch_size

    def weight(module: str, *shape: int) -> Piece:
        return Piece.whole(f"{prefix}.{module}.weight", *shape)

    plan = with_bias("vision.patches", weight("embeddings.patch_embedding", hidden, 3, patch, patch))
    plan["vision.positions"] = unquantized(weight("embeddings.position_embedding", spec.trained_side**2, hidden))
    for index in range(spec.layers):
        name, layer = f"vision.{index}", f"encoder.layers.{index}"
        plan |= with_bias(f"{name}.attention_norm", weight(f"{layer}.layer_norm1", hidden))
        plan |= with_bias(f"{name}.qkv", *(weight(f"{layer}.self_attn.{part}_proj", hidden, hidden) for part in "qkv"))
        plan |= with_bias(f"{name}.output", weight(f"{layer}.self_attn.out_proj", hidden, hidden))
        plan |= with_bias(f"{name}.mlp_norm", weight(f"{layer}.layer_norm2", hidden))
        plan |= with_bias(f"{name}.up", weight(f"{layer}.mlp.fc1", wide, hidden))
        plan |= with_bias(f"{name}.down", weight(f"{layer}.mlp.fc2", hidden, wide))
    return plan | with_bias("vision.final_norm", weight("post_layernorm", hidden))
