"""Refuses settings that cannot go together, on any device."""

from ipc.errors import Refused
from launcher.settings.config import BUILT_IN_RUNNER, Config, flag


def refuse_contradictions(config: Config, *, has_other_hosts: bool) -> None:
    if config.prefill or config.decode or config.prefill_tp or config.decode_tp:
        if not (config.prefill and config.decode):
            raise Refused("Split roles need both --prefill and --decode: give each a number of replicas.")
        if config.data_parallel_size:
            raise Refused("--data-parallel-size is for the mixed role: drop it, or drop --prefill and --decode.")
    if config.nnodes > 1 and not has_other_hosts:
        raise Refused(f"--nnodes {config.nnodes} waits for other hosts: add --listen HOST:PORT, where they can join.")
    if config.device_ids == [] and not has_other_hosts:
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
