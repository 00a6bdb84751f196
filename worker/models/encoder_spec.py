"""What a config's `vision_config` says of its transformer over patches."""

from dataclasses import dataclass

from ipc.errors import Refused
from worker.models.fields import Config, count, positive, require, section

SOURCE = "vision_config"


@dataclass(frozen=True)
class EncoderSpec:
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    patch_size: int  # in pixels
    trained_side: int  # The table of positions is for a square of this many patches a side.
    norm_epsilon: float

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads


def describe_encoder(config: Config, defaults: Config) -> EncoderSpec:
    vision = {"hidden_size": 1152, "num_attention_heads": 16, "layer_norm_eps": 1e-6} | defaults
    vision |= section(config, SOURCE)
    require(vision, "hidden_act", "gelu_pytorch_tanh", SOURCE)
    require(vision, "num_channels", 3, SOURCE)
    hidden_size, heads, patch_size = (
        count(vision, key, SOURCE) for key in ("hidden_size", "num_attention_heads", "patch_size")
    )
    if hidden_size % (4 * heads):
        raise Refused(f"{SOURCE}'s hidden_size ({hidden_size}) must give each of {heads} heads a multiple of 4.")
    return EncoderSpec(
        layers=count(vision, "num_hidden_layers", SOURCE),
        hidden_size=hidden_size,
        intermediate_size=count(vision, "intermediate_size", SOURCE),
        heads=heads,
        patch_size=patch_size,
        trained_side=count(vision, "image_size", SOURCE) // patch_size,
        norm_epsilon=positive(vision, "layer_norm_eps", SOURCE),
    )
