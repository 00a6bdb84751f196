"""Which settings `paddock update` can change, and what the cluster's settings are after it."""

from typing import Any, TypeVar

from ipc.errors import Refused
from launcher.settings.config import COUNT_SETTINGS, Config, flag, make_config
from launcher.settings.rules import Resolved, resolve

AnyConfig = TypeVar("AnyConfig", bound=Config)
LIVE_SETTINGS = {
    *("model", "revision", "served_model_name", "quantization", "chat_template", "tool_call_parser"),
    *("max_num_seqs", "max_model_len", "max_num_batched_tokens", "use_cudagraph", "speculative_config"),
    *("gpu_memory_utilization", "num_gpu_blocks_override", "enable_prefix_caching", "swap_space", "num_cpu_blocks"),
    "min_remote_prefill_tokens",
}
_SETTINGS_THAT_NAME_CODE = ("runner", "kvcache_storage_backend")


def with_live_settings(config: AnyConfig, settings: dict[str, Any]) -> AnyConfig:
    checked = Config.model_validate({"model": config.model} | settings)
    return config.model_copy(update={name: getattr(checked, name) for name in settings})


def plan_update(
    started: Resolved, earlier: dict[str, Any], current: Config, asked: dict[str, Any]
) -> tuple[Resolved, dict[str, Any]]:
    """Returns the new settings, and what all updates have set, this one included. Raises `Refused`.

    `started` has the settings of the start, `earlier` what the updates since have set, and `asked` what this one sets.
    What was left open at the start is chosen again, since it may depend on the model.
    """
    flags = {name: getattr(started, name) for name in Config.model_fields}
    flags = {name: value for name, value in flags.items() if name == "device" or not started.is_default(name)}
    asked = {name: None if _asks_for_default(name, value) else value for name, value in asked.items()}
    wanted = make_config({"model": current.model} | _without_nulls(asked))
    for name in asked.keys() - LIVE_SETTINGS:
        if not _is_as_started(name, wanted, started):
            raise Refused(f"{flag(name)} cannot be changed by an update{_advice(name)}.")
    given = earlier | {name: value for name, value in asked.items() if name in LIVE_SETTINGS}
    if wanted.model != current.model and "revision" not in asked:
        given["revision"] = None
    is_named_by_model = current.model_names[0] == current.model
    names = wanted.served_model_name or ([wanted.model] if is_named_by_model else [])
    given["served_model_name"] = list(dict.fromkeys([*names, *current.model_names]))  # The old names stay, as aliases.
    return resolve(make_config(_without_nulls(flags | given))), given


def _is_as_started(name: str, wanted: Config, started: Config) -> bool:
    """An update may repeat a setting that it cannot change, as the cluster's own config file does."""
    return name in Config.model_fields and getattr(wanted, name) in (getattr(started, name), "auto")


def _asks_for_default(name: str, value: object) -> bool:
    return name in LIVE_SETTINGS - {"model", "served_model_name"} and str(value).lower() == "none"


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _advice(name: str) -> str:
    if name in COUNT_SETTINGS.values():
        return ": use `paddock scale`"
    if name == "tenants":
        return ": edit the file that the cluster has, and send its launcher SIGHUP"
    reason = ", as it names code to run" if name in _SETTINGS_THAT_NAME_CODE else ""
    return f"{reason}: start the cluster again with the new value"
