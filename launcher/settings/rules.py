"""The one table of what depends on the device or the model, and how it fills in the settings that were left open.

A default never overrides what the user asked for: the launcher obeys, or refuses and says why.
"""

import logging
import math
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

from pydantic import Field

from ipc.errors import Refused
from ipc.messages import DraftSettings
from launcher.devices.discovery import discover
from launcher.settings.config import BUILT_IN_RUNNER, Config, flag, roles
from launcher.settings.contradictions import refuse_contradictions
from launcher.settings.speculation import read_speculative_config

MIB = 1 << 20
CPU, GPU, XPU = ("cpu",), ("gpu",), ("xpu",)
_NO_DRAFTS = read_speculative_config({"method": "none"})


@dataclass(frozen=True)
class Rule:
    devices: tuple[str, ...]
    setting: str
    value: Any
    reason: str
    model: str | None = None  # its folder in worker/models; None for every model
    is_limit: bool = False  # The built-in runner can do nothing else, so another value is refused.
    needs_built_in_runner: bool = False


# For each setting, the first row that fits counts.
RULES = [
    Rule(CPU, "max_num_batched_tokens", 512, "a longer step would stall running streams for seconds"),
    Rule(GPU + XPU, "max_num_batched_tokens", 2048, "a card needs wide steps to be busy"),
    Rule(CPU, "gpu_memory_utilization", 0.4, "the pools share the host's memory with everything else"),
    Rule(GPU + XPU, "gpu_memory_utilization", 0.9, "the cluster has its cards' memory to itself"),
    Rule(GPU, "use_cudagraph", True, "a replayed step saves launching each of its kernels"),
    Rule(CPU + XPU, "use_cudagraph", False, "Paddock captures graphs only on GPU", is_limit=True),
    Rule(
        CPU,
        "speculative_config",
        read_speculative_config({"method": "ngram"}),
        "on the native kernels drafts cannot change an answer",
        needs_built_in_runner=True,
    ),
    Rule(CPU, "speculative_config", _NO_DRAFTS, "a runner of your own gets drafts only if they are asked for"),
    Rule(GPU + XPU, "speculative_config", _NO_DRAFTS, "on a card drafts may change which of two near ties wins"),
    Rule(
        XPU,
        "enable_prefix_caching",
        False,
        "it is unproven for PaddleOCR-VL on XPU, where FastDeploy also leaves it off; "
        "--enable-prefix-caching turns it on",
        model="paddleocr_vl",
    ),
    Rule(CPU + GPU + XPU, "enable_prefix_caching", True, "nothing speaks against it for this model on this device"),
]

# A front end's core streams about 15,000 tokens a second. A card is assumed to make about 6,000: none was measured.
WORKERS_PER_FRONT_END = {"cpu": 16, "gpu": 2, "xpu": 2}
THREADS_PER_FRONT_END = 4  # of the host's, so that most are left for its workers

# What a card must still hold once its pool is sized. These are allowances, not measurements.
CONTEXT_BYTES = 640 * MIB  # for each process that uses the card
_COLLECTIVES_BYTES = 512 * MIB
_GRAPHS_BYTES = 512 * MIB


@dataclass(frozen=True)
class Default:
    """A setting that the user left open, and why it got its value."""

    setting: str
    value: Any
    reason: str
    level: int = logging.INFO

    def __str__(self) -> str:
        if isinstance(self.value, bool):
            return f"{flag(self.setting if self.value else 'no_' + self.setting)}: {self.reason}"
        return f"{flag(self.setting)} {self.value}: {self.reason}"


class Resolved(Config):
    """Settings with their defaults filled in. `choices` says which those were, and why."""

    choices: list[Default] = Field([], exclude=True)
    may_shorten: bool = Field(False, exclude=True)  # whether --max-model-len was left open, to fit the pools
    draft: DraftSettings | None = Field(None, exclude=True)  # once the draft model has been found

    def is_default(self, setting: str) -> bool:
        return any(choice.setting == setting for choice in self.choices)


def resolve(config: Config) -> Resolved:
    """Choose the device and fill in what depends on it alone. Refuse settings that contradict each other."""
    refuse_contradictions(config, has_other_hosts=has_other_hosts(config))
    require_tracing(config)
    update: dict[str, Any] = {"served_model_name": config.model_names}
    if config.prefill:
        update |= {name: getattr(config, name) or config.tensor_parallel_size for name in ("prefill_tp", "decode_tp")}
    else:
        update["data_parallel_size"] = config.data_parallel_size or 1
    choices = []
    if config.device == "auto":
        found = discover(built_in_runner=config.runner == BUILT_IN_RUNNER)
        level = logging.WARNING if found.cards_lie_idle else logging.INFO
        choices.append(Default("device", found.kind, found.reason, level))
    if config.kvcache_storage_backend and config.enable_prefix_caching is None:
        choices.append(Default("enable_prefix_caching", True, "the store is a tier of the prefix cache"))
    resolved = _choose(config.model_copy(update=update), choices)
    awaits_model = {rule.setting for rule in RULES if rule.model and resolved.device in rule.devices}
    return _apply(resolved, [rule for rule in RULES if rule.setting not in awaits_model])


def resolve_for_model(config: Config, model: str | None) -> Resolved:
    """Fill in what `resolve` had to leave open."""
    resolved = _apply(_choose(config, []), [rule for rule in RULES if rule.model in (None, model)])
    return resolved.model_copy(update={"may_shorten": config.max_model_len is None})


def reserved_bytes(config: Config, workers: int = 1) -> int:
    """What a card with so many workers keeps free beside their weights, their steps' working memory and their pools."""
    if config.device == "cpu":
        return 0
    has_collectives = any(ranks > 1 for _, ranks in roles(config).values())
    for_managers = len(roles(config)) * CONTEXT_BYTES  # Each role's cache manager maps every card's pool.
    for_collectives = _COLLECTIVES_BYTES if has_collectives else 0
    models = 2 if config.draft_model else 1
    for_graphs = models * _GRAPHS_BYTES if config.use_cudagraph else 0
    return for_managers + workers * (for_collectives + for_graphs)


def count_front_ends(config: Config, workers: int, threads: int) -> int:
    """For a host that has `threads`, in a cluster that has `workers`."""
    wanted = math.ceil(workers / WORKERS_PER_FRONT_END[config.device])
    affordable = threads // THREADS_PER_FRONT_END
    return config.api_server_count or max(min(wanted, affordable), 1)


def _choose(config: Config, choices: list[Default]) -> Resolved:
    values = dict(config) | {choice.setting: choice.value for choice in choices}
    values["choices"] = [*values.get("choices", []), *choices]
    return Resolved.model_construct(**values)


def _apply(config: Resolved, rules: list[Rule]) -> Resolved:
    for rule in rules:
        if config.device not in rule.devices or (rule.needs_built_in_runner and config.runner != BUILT_IN_RUNNER):
            continue
        asked = getattr(config, rule.setting)
        if asked is None:
            level = logging.DEBUG if "cpu" in rule.devices else logging.INFO  # What holds on CPU surprises nobody.
            config = _choose(config, [Default(rule.setting, rule.value, rule.reason, level)])
        elif rule.is_limit and asked != rule.value and config.runner == BUILT_IN_RUNNER:
            raise Refused(f"{flag(rule.setting)} cannot be had on {config.device}, as {rule.reason}: drop it.")
    return config


def require_tracing(config: Config) -> None:
    """Refuse --otlp-traces-endpoint if this host lacks the exporter. Only a host that serves clients needs it."""
    if config.otlp_traces_endpoint and not any(distributions(name="opentelemetry-exporter-otlp-proto-http")):
        raise Refused("--otlp-traces-endpoint needs OpenTelemetry on this host: install Paddock with its `otlp` extra.")


def has_other_hosts(config: Config) -> bool:
    return bool(config.listen or config.ray_address)
