"""A config's rotary positions."""

import math
from dataclasses import dataclass

from ipc.errors import Refused
from worker.models.fields import Config, count, positive, require, section

_TRAINED = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each of a head's pairs
    axes: tuple[int, ...]  # which of a token's time, row and column turns each pair
    gain: float = 1.0  # It multiplies queries and keys alike, so scores grow by its square.
    reach: int = 0  # the positions that its scaling is made for, if it says


def read_rope(config: Config, head_dim: int, grid_rope: bool, *, slides: bool = False) -> Rope:
    """Older configs have rope_theta beside rope_scaling. Newer ones have both in rope_parameters, perhaps once for
    each kind of layer."""
    parameters = section(config, "rope_parameters")
    if {"full_attention", "sliding_attention"} & parameters.keys():
        parameters = section(parameters, "sliding_attention" if slides else "full_attention")
    if slides and "rope_local_base_freq" in config:
        rope = {"rope_theta": config["rope_local_base_freq"]} | parameters
    else:
        rope = {"rope_theta": config["rope_theta"]} | parameters | section(config, "rope_scaling")
    if _TRAINED in config:  # Transformers lets this one overrule.
        rope[_TRAINED] = config[_TRAINED]
    require(rope, "partial_rotary_factor", 1)
    require(rope, "rope_interleaved", False)

    theta, axes = positive(rope, "rope_theta"), _axes(rope, head_dim, grid_rope)
    frequencies = [theta ** (-2 * pair / head_dim) for pair in range(head_dim // 2)]
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return Rope(tuple(frequencies), axes)
        case "linear":
            return Rope(tuple(frequency / positive(rope, "factor") for frequency in frequencies), axes)
        case "llama3":
            return Rope(tuple(_llama3_frequency(frequency, rope) for frequency in frequencies), axes)
        case "yarn":
            return _yarn(rope, count(config, "max_position_embeddings"), frequencies, axes)
        case other:
            raise Refused(f"The rope_type {other!r} is not implemented: Paddock has default, linear, llama3 and yarn.")


def _axes(rope: Config, head_dim: int, grid_rope: bool) -> tuple[int, ...]:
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


def _llama3_frequency(frequency: float, rope: Config) -> float:
    """Slow the pairs that turned few times over the training context, keep the fast ones, and blend between."""
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    turns = positive(rope, _TRAINED) * frequency / math.tau
    if turns <= low:
        kept = 0.0
    elif turns >= high:
        kept = 1.0
    else:
        kept = (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / positive(rope, "factor"))


def _yarn(rope: Config, positions: int, frequencies: list[float], axes: tuple[int, ...]) -> Rope:
    """As llama3, but the blend is linear in the pairs' numbers, and attention is sharpened."""
    rope = {_TRAINED: positions, "beta_fast": 32, "beta_slow": 1} | rope
    trained, pairs = positive(rope, _TRAINED), len(frequencies)
    factor = positive({"factor": positions / trained} | rope, "factor")
    if positive(rope, "rope_theta") <= 1:
        raise Refused("config.json's rope_theta must be over 1 for yarn.")

    def pair_that_turned(key: str) -> float:
        return pairs * math.log(trained / (math.tau * positive(rope, key)), rope["rope_theta"])

    fast, slow = pair_that_turned("beta_fast"), pair_that_turned("beta_slow")
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    slowed = [min(max((pair - fast) / (slow - fast or 0.001), 0), 1) for pair in range(pairs)]

    def gain_at(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    gain = gain_at(1)
    if "attention_factor" in rope:
        gain = positive(rope, "attention_factor")
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = gain_at(positive(rope, "mscale")) / gain_at(positive(rope, "mscale_all_dim"))
    blended = (frequency * (1 - share + share / factor) for frequency, share in zip(frequencies, slowed, strict=True))
    return Rope(tuple(blended), axes, gain, int(trained * factor))
