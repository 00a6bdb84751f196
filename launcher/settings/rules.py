"""The one table of what depends on the device or the model, and the checks of settings that cannot go together.

A default never overrides what the user asked for: the launcher obeys, or refuses and says why.
"""

import logging
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

from pydantic import Field

from ipc.errors import Refused
from ipc.messages import DraftSettings
from launcher.devices.discovery import discover
from launcher.settings.config import BUILT_IN_RUNNER, Config, flag, roles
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

# A front end's core streams about 15,000 tokens a second, and a card makes about 6,000.
_WORKERS_PER_FRONT_END = {"cpu": 16, "gpu": 2, "xpu": 2}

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
    choices: list[Default] = Field([], exclude=True)
    may_shorten: bool = Field(False, exclude=True)  # whether --max-model-len was left open, to fit the pools
    draft: DraftSettings | None = Field(None, exclude=True)  # once the draft model has been found

    def is_default(self, setting: str) -> bool:
        return any(choice.setting == setting for choice in self.choices)


def resolve(config: Config) -> Resolved:
    """Choose the device and fill in what depends on it alone. Refuse settings that contradict each other."""
    _refuse_contradictions(config)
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
    for_graphs = bool(config.use_cudagraph) * (2 if config.draft_model else 1) * _GRAPHS_BYTES
    return for_managers + workers * (has_collectives * _COLLECTIVES_BYTES + for_graphs)


def count_front_ends(config: Config, workers: int, threads: int) -> int:
    """For a host with so many threads that serves the clients of so many workers. It keeps most cores for workers."""
    wanted = -(-workers // _WORKERS_PER_FRONT_END[config.device])
    return config.api_server_count or max(min(wanted, threads // 4), 1)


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


def _refuse_contradictions(config: Config) -> None:
    if config.prefill or config.decode or config.prefill_tp or config.decode_tp:
        if not (config.prefill and config.decode):
            raise Refused("Split roles need both --prefill and --decode: give each a number of replicas.")
        if config.data_parallel_size:
            raise Refused("--data-parallel-size is for the mixed role: drop it, or drop --prefill and --decode.")
    if config.nnodes > 1 and not has_other_hosts(config):
        raise Refused(f"--nnodes {config.nnodes} waits for other hosts: add --listen HOST:PORT, where they can join.")
    if config.device_ids == [] and not has_other_hosts(config):
        raise Refused("--device-ids none leaves all work to other hosts: add --listen or --ray-address.")
    if config.ray_http_port and not config.ray_address:
        raise Refused("--ray-http-port is for hosts that Ray places: add --ray-address, or give `paddock join` --port.")
    if config.ray_http_port and config.ray_http_port in (config.port, config.metrics_port):
        raise Refused("--ray-http-port needs a port of its own, since Ray may place a host on this node: change it.")
    if config.swap_space is not None and config.num_cpu_blocks is not None:
        raise Refused("--swap-space and --num-cpu-blocks both size the host pool: give one of them.")
    if config.kvcache_storage_url and not config.kvcache_storage_backend:
        raise Refused("--kvcache-storage-url needs --kvcache-storage-backend, such as file or redis.")
    if config.kvcache_storage_backend and config.enable_prefix_caching is False:
        raise Refused("A store is a tier of the prefix cache: drop --no-enable-prefix-caching, or drop the store.")
    if config.quantization and config.runner != BUILT_IN_RUNNER:
        raise Refused("--quantization is done by the built-in runner: drop it, or drop --runner.")
    module, _, name = config.runner.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise Refused(f"{flag('runner')} cannot be {config.runner!r}: write it as module:Class.")


def require_tracing(config: Config) -> None:
    """For a host that serves clients."""
    if config.otlp_traces_endpoint and not any(distributions(name="opentelemetry-exporter-otlp-proto-http")):
        raise Refused("--otlp-traces-endpoint needs OpenTelemetry on this host: install Paddock with its `otlp` extra.")


def has_other_hosts(config: Config) -> bool:
    return bool(config.listen or config.ray_address)
