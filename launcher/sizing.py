"""How many blocks each pool gets. On CPU, one budget for the host is divided among all its pools."""

from dataclasses import dataclass

from ipc.errors import Refused
from ipc.kv import KVShape
from launcher.config import Config
from launcher.plan import roles

GIB = 1 << 30


@dataclass(frozen=True)
class PoolSizes:
    shapes: dict[str, list[KVShape]]  # by role, then rank
    device_blocks: int  # The same in every pool, so that any request fits any replica.
    host_blocks: int  # for each role

    def replica_bytes(self, role: str, block_size: int) -> int:
        return (self.device_blocks + 1) * sum(shape.block_bytes(block_size) for shape in self.shapes[role])


def size_pools(config: Config, shapes: dict[str, list[KVShape]], free_bytes: int) -> PoolSizes:
    assert config.max_model_len and config.gpu_memory_utilization
    size = config.block_size
    wholes = {shape.whole() for each in shapes.values() for shape in each}
    if len(wholes) > 1:
        raise Refused("The runner's ranks disagree on the KV shape: all but their heads must be the same.")
    whole_bytes = wholes.pop().block_bytes(size)
    host_blocks = config.num_cpu_blocks or int((config.swap_space or 0) * GIB) // whole_bytes
    if config.swap_space and not host_blocks:
        raise Refused(f"--swap-space {config.swap_space} holds no block of {readable(whole_bytes)}: raise it.")
    host_bytes = host_blocks * whole_bytes * len(shapes)
    row_bytes = sum(  # one block in every device pool
        roles(config)[role][0] * shape.block_bytes(size) for role, each in shapes.items() for shape in each
    )
    per_request = -(-config.max_model_len // size)
    affordable = int(max(free_bytes - host_bytes, 0) * config.gpu_memory_utilization) // row_bytes
    blocks = config.num_gpu_blocks_override or min(affordable, per_request * config.max_num_seqs)
    if host_bytes + blocks * row_bytes > free_bytes:
        raise Refused(
            f"The pools need {readable(blocks * row_bytes)} on the devices and {readable(host_bytes)} on the host, "
            f"but {readable(free_bytes)} of memory is free: "
            "lower --swap-space, --num-cpu-blocks or --num-gpu-blocks-override."
        )
    if blocks < per_request:
        knob = "--num-gpu-blocks-override" if config.num_gpu_blocks_override else "--gpu-memory-utilization"
        raise Refused(
            f"One request of --max-model-len {config.max_model_len} needs {per_request} blocks "
            f"({readable(per_request * whole_bytes)}), but each pool has {blocks} ({blocks * size} tokens): "
            f"lower --max-model-len, or raise {knob}."
        )
    return PoolSizes(shapes, blocks, host_blocks)


def readable(size_bytes: int) -> str:
    return f"{size_bytes / GIB:.1f} GiB" if size_bytes >= GIB else f"{size_bytes / (1 << 20):.1f} MiB"
