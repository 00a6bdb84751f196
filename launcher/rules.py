"""Resolves settings: the rules that depend on the device or the model, and what cannot go together."""

from typing import Any

from ipc.errors import Refused
from launcher.config import Config, flag

# Defaults that depend on the device. One never overrides what the user asked for.
DEVICE_DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": {
        "max_num_batched_tokens": 512,
        "gpu_memory_utilization": 0.4,
        "enable_prefix_caching": True,
        "use_cudagraph": False,
    },
}


def resolve(config: Config) -> Config:
    """Fill in what depends on the device, and refuse settings that contradict each other."""
    device = "cpu" if config.device == "auto" else config.device
    if device not in DEVICE_DEFAULTS:
        raise Refused(f"This release of Paddock does not run on {device}: use --device cpu.")
    update = {name: value for name, value in DEVICE_DEFAULTS[device].items() if getattr(config, name) is None}
    update |= {"device": device, "served_model_name": config.served_model_name or config.model}
    if config.prefill or config.decode or config.prefill_tp or config.decode_tp:
        if not (config.prefill and config.decode):
            raise Refused("Split roles need both --prefill and --decode: give each a number of replicas.")
        if config.data_parallel_size:
            raise Refused("--data-parallel-size is for the mixed role: drop it, or drop --prefill and --decode.")
        update |= {name: getattr(config, name) or config.tensor_parallel_size for name in ("prefill_tp", "decode_tp")}
    else:
        update["data_parallel_size"] = config.data_parallel_size or 1
    if config.device_ids is not None and len(set(config.device_ids)) < len(config.device_ids):
        raise Refused("--device-ids names a device twice: list each once.")
    if config.swap_space is not None and config.num_cpu_blocks is not None:
        raise Refused("--swap-space and --num-cpu-blocks both size the host pool: give one of them.")
    if config.kvcache_storage_url and not config.kvcache_storage_backend:
        raise Refused("--kvcache-storage-url needs --kvcache-storage-backend, such as file or redis.")
    if config.kvcache_storage_backend and config.enable_prefix_caching is False:
        raise Refused("A store is a tier of the prefix cache: drop --no-enable-prefix-caching, or drop the store.")
    module, _, name = config.runner.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise Refused(f"{flag('runner')} cannot be {config.runner!r}: write it as module:Class.")
    return config.model_copy(update=update)
