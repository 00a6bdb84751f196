"""How a model's weights are quantized: by `--quantization`, or as its config.json says that they were published."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ipc.errors import Refused
from worker.models import quantizer
from worker.models.fields import Config, count, read_settings, section

# These two are not of config.json. The launcher adds them, so that a worker can plan without opening the checkpoint.
CHOSEN = "paddock_quantization"  # See `with_quantization`.
FOUND_UNQUANTIZED = "paddock_found_unquantized"  # the modules whose matrices the checkpoint holds as floats

FLAG_BITS = {"wint8": 8, "wint4": 4}
_SOURCE = "quantization_config"
# Where tools have put the settings instead, each with the method that it implies.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": None}
_WHOLE = 0
_LINEARS, _EMBEDDINGS = r"(?!.*\.embed_tokens$)", r".*\.embed_tokens$"  # patterns for the modules of each class


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint holds one matrix."""

    packing: Literal["gptq", "gptq_v2", "awq", "pack-quantized", "int-quantized", "float-quantized"]
    bits: int
    group: int  # The inputs that share a scale, or 0 for all,
    scale_rows: int = 1  # and likewise the outputs.
    symmetric: bool = True
    reordered: bool = False  # A group's inputs are not neighbours.
    scale_names: tuple[str, ...] = ("weight_scale",)  # The first that the checkpoint has counts.

    @property
    def is_integer(self) -> bool:
        return self.packing != "float-quantized"


@dataclass(frozen=True)
class Quantization:
    name: str
    bits: int | None = None  # of `--quantization`
    schemes: tuple[tuple[re.Pattern[str], Scheme], ...] = ()  # of a published checkpoint; the first match counts
    unquantized: frozenset[str] = frozenset()

    def scheme(self, module: str) -> Scheme | None:
        if module in self.unquantized:
            return None
        return next((scheme for pattern, scheme in self.schemes if pattern.match(module)), None)


def with_quantization(folder: Path, config: Config, flag: str | None) -> Config:
    """The config, with all that decides how its weights are quantized. It is unchanged if they are not."""
    for name, method in _SIDE_FILES.items():
        if not _published(config) and (settings := read_settings(folder / name)):
            config = config | {_SOURCE: {"quant_method": method} | settings}
    if flag and _published(config):
        raise Refused(
            f"--quantization {flag} is for 16-bit and 32-bit weights, but these are quantized already "
            f"({_published(config).get('quant_method')!r:.40}): drop the flag, and they load as they are."
        )
    is_quantized = flag or _published(config)
    return config | {CHOSEN: {"flag": flag, "version": quantizer.VERSION}} if is_quantized else config


def read_quantization(config: Config) -> Quantization | None:
    if flag := section(config, CHOSEN).get("flag"):
        return Quantization(flag, FLAG_BITS[flag])
    if not (settings := _published(config)):
        return None
    method = _one_of(settings, "quant_method", *_READERS)
    schemes = tuple((_compiled(pattern), scheme) for pattern, scheme in _READERS[method](settings))
    return Quantization(method, None, schemes, frozenset(config.get(FOUND_UNQUANTIZED, ["lm_head"])))


def _published(config: Config) -> Config:
    return section(config, _SOURCE) or section(config, "compression_config")


def _gptq(settings: Config) -> list[tuple[str, Scheme]]:
    return _with_overrides({"checkpoint_format": settings.get("format", "gptq"), "sym": True} | settings, _gptq_scheme)


def _gptq_scheme(settings: Config) -> Scheme:
    packing, bits = _one_of(settings, "checkpoint_format", "gptq", "gptq_v2"), _one_of(settings, "bits", 4, 8)
    return Scheme(packing, bits, _group_size(settings), 1, bool(settings["sym"]), bool(settings.get("desc_act")))


def _awq(settings: Config) -> list[tuple[str, Scheme]]:
    older = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")}
    return _with_overrides(older | {"version": settings.get("format", "gemm")} | settings, _awq_scheme)


def _awq_scheme(settings: Config) -> Scheme:
    """The zeros are saved even where zero_point is false."""
    _one_of(settings, "version", "gemm")
    return Scheme("awq", _one_of(settings, "bits", 4), _group_size(settings), symmetric=False)


def _with_overrides(settings: Config, read: Callable[[Config], Scheme]) -> list[tuple[str, Scheme]]:
    """`dynamic` changes the settings of the modules that match a pattern. Those of -: are found to be floats."""
    _refuse_any(settings, "is_marlin_format", "rotation", "adapter")
    _refuse_any(section(settings, "meta", _SOURCE), "rotation")
    dynamic = section(settings, "dynamic", _SOURCE)
    changed = [pattern for pattern in dynamic if not pattern.startswith("-:")]
    overrides = [(each.removeprefix("+:"), read(settings | section(dynamic, each, _SOURCE))) for each in changed]
    return [*overrides, (_LINEARS, read(settings))]


def _fp8(settings: Config) -> list[tuple[str, Scheme]]:
    _one_of({"fmt": "e4m3"} | settings, "fmt", "e4m3")
    _refuse_any(settings, "kv_cache_scheme", "weight_scale_semantics")  # With the second, scales divide.
    rows, inputs = _block(settings, "weight_block_size") if "weight_block_size" in settings else (_WHOLE, _WHOLE)
    return [(_LINEARS, Scheme("float-quantized", 8, inputs, rows, scale_names=("weight_scale_inv", "weight_scale")))]


def _compressed_tensors(settings: Config) -> list[tuple[str, Scheme]]:
    sparsity = section(settings, "sparsity_config", _SOURCE)
    if sparsity.get("format", "dense") != "dense":
        raise _unimplemented(settings, "sparsity_config", "weights that are stored densely")
    _refuse_any(settings, "kv_cache_scheme", "transform_config", "moe_sparsity_config")
    _one_of({"quantization_status": "compressed"} | settings, "quantization_status", "compressed", "frozen")
    groups = section(settings, "config_groups", _SOURCE)
    targets = []
    for group in (section(groups, name, _SOURCE) for name in groups):
        if not isinstance(group.get("targets"), list):
            raise Refused(f"{_SOURCE}'s targets must be a list, not {group.get('targets')!r:.80}.")
        if weights := section(group, "weights", _SOURCE):  # Activations are rounded as the kernels see fit.
            scheme = _compressed_scheme({"format": settings.get("format")} | group, weights)
            targets += [(*_target_pattern(str(target)), scheme) for target in group["targets"]]
    return [(pattern, scheme) for _, pattern, scheme in sorted(targets, key=lambda target: target[0])]


def _compressed_scheme(group: Config, weights: Config) -> Scheme:
    weights = {"type": "int", "symmetric": True} | weights
    kind = _one_of(weights, "type", "int", "float")
    formats = ["pack-quantized", "int-quantized"] if kind == "int" else ["float-quantized"]
    packing = _one_of(group, "format", *formats, "naive-quantized")
    bits = _one_of(weights, "num_bits", *([4, 8] if kind == "int" else [8]))
    symmetric = _one_of(weights, "symmetric", *([True, False] if kind == "int" else [True]))
    scheme = Scheme(formats[-1] if packing == "naive-quantized" else packing, bits, _WHOLE, 1, symmetric)  # type: ignore[arg-type]
    match _one_of(weights, "strategy", "tensor", "channel", "group", "block"):
        case "tensor":
            return replace(scheme, scale_rows=_WHOLE)
        case "group":
            reordered = weights.get("actorder") in (True, "group", "dynamic")
            return replace(scheme, group=_group_size(weights), reordered=reordered)
        case "block":
            rows, inputs = _block(weights, "block_structure")
            return replace(scheme, group=inputs, scale_rows=rows)
    return scheme


def _target_pattern(target: str) -> tuple[int, str]:
    """A module's own name ranks before a pattern, and that before a class, such as Linear."""
    if target.startswith("re:"):
        return 1, target.removeprefix("re:")
    for kind, pattern in (("Linear", _LINEARS), ("Embedding", _EMBEDDINGS)):
        if target.endswith(kind):
            return 2, pattern
    return 0, re.escape(target) + "$"


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise Refused(f"{_SOURCE}'s target {pattern!r:.80} is no regular expression: {error}.") from None


def _group_size(settings: Config) -> int:
    return _WHOLE if settings.get("group_size") == -1 else count(settings, "group_size", _SOURCE)


def _block(settings: Config, key: str) -> tuple[int, int]:
    match settings.get(key):
        case [int(rows), int(inputs)] if min(rows, inputs) > 0:
            return rows, inputs
        case other:
            raise Refused(f"{_SOURCE}'s {key} must be two positive integers, not {other!r:.80}.")


def _one_of(settings: Config, key: str, *implemented: Any) -> Any:
    value = settings.get(key)
    value = value.lower() if isinstance(value, str) else value
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if value not in implemented:
        raise _unimplemented(settings, key, ", ".join(map(repr, implemented)))
    return implemented[implemented.index(value)]


def _refuse_any(settings: Config, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise _unimplemented(settings, key, "checkpoints without one")


def _unimplemented(settings: Config, key: str, instead: str) -> Refused:
    return Refused(
        f"{_SOURCE} sets {key} to {settings.get(key)!r:.80}, which is not implemented: Paddock reads {instead}. "
        "Serve the model's 16-bit weights with --quantization instead."
    )


_READERS = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "compressed-tensors": _compressed_tensors}
