"""How many blocks each pool of a host gets. CPU pools divide one budget; among cards, the fullest decides."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ipc.errors import Refused
from ipc.kv import KVShape
from ipc.messages import Loaded
from ipc.sizes import readable
from launcher.planning.plan import runs_draft_model
from launcher.settings.config import Config, roles
from launcher.settings.rules import CONTEXT_BYTES, Default, Resolved, reserved_bytes

if TYPE_CHECKING:  # The controller starts sooner without the models' code.
    from worker.models.spec import DecoderSpec

GIB = 1 << 30
DRAFT_POOL_TOKENS = 32768  # at most. Only a few sequences at a time have drafts.


@dataclass(frozen=True)
class BlockCost:
    """What a number of blocks takes in some device pools, and in the draft model's pools beside them."""

    block_size: int
    block_bytes: int  # of one block in each of the device pools
    draft_bytes: int = 0  # likewise

    def bytes(self, blocks: int) -> int:
        return blocks * self.block_bytes + draft_blocks(blocks, self.block_size) * self.draft_bytes

    def blocks(self, budget_bytes: float) -> int:
        """The most that fit."""
        largest_drafts = DRAFT_POOL_TOKENS // self.block_size * self.draft_bytes
        growing_together = budget_bytes / (self.block_bytes + self.draft_bytes)
        return int(max(growing_together, (budget_bytes - largest_drafts) / self.block_bytes, 0))


def draft_blocks(device_blocks: int, block_size: int) -> int:
    return min(device_blocks, DRAFT_POOL_TOKENS // block_size)


def draft_block_bytes(config: Resolved, role: str, rank: int = 0) -> int:
    """0 for a worker with no draft model."""
    return config.draft.shape.block_bytes(config.block_size) if config.draft and runs_draft_model(role, rank) else 0


@dataclass(frozen=True)
class PoolSizes:
    shapes: dict[str, list[KVShape]]  # by role, then rank
    host_blocks: int  # for each role
    device_blocks: int  # Each pool holds at least one request of the longest length.
    shortened: Default | None  # the lower --max-model-len that this takes, if any

    def replica_bytes(self, role: str, config: Resolved) -> int:
        """With the scratch blocks."""
        block_bytes = sum(shape.block_bytes(config.block_size) for shape in self.shapes[role])
        cost = BlockCost(config.block_size, block_bytes, draft_block_bytes(config, role))
        return cost.bytes(self.device_blocks) + cost.bytes(1)


def size_pools(
    config: Resolved, shapes: dict[str, list[KVShape]], free_bytes: int, cards: Sequence[tuple[KVShape, int]] = ()
) -> PoolSizes:
    """`free_bytes` is the host's. `cards` has, for each worker on a card, its shape and the bytes left for its pool."""
    assert config.max_model_len and config.gpu_memory_utilization
    size = config.block_size
    wholes = {shape.whole() for each in shapes.values() for shape in each}
    if len(wholes) > 1:
        raise Refused("The runner's ranks disagree on the KV shape: all but their heads must be the same.")
    whole_bytes = wholes.pop().block_bytes(size)
    host_blocks = host_pool_blocks(config, whole_bytes)
    if config.swap_space and not host_blocks:
        raise Refused(f"--swap-space {config.swap_space} holds no block of {readable(whole_bytes)}: raise it.")
    host_bytes = host_blocks * whole_bytes * len(shapes)
    row_bytes = sum(  # one block in every device pool
        roles(config)[role][0] * shape.block_bytes(size) for role, each in shapes.items() for shape in each
    )
    per_request = math.ceil(config.max_model_len / size)
    row = BlockCost(size, row_bytes, sum(roles(config)[role][0] * draft_block_bytes(config, role) for role in shapes))
    drafts = {each[0]: found for role, each in shapes.items() if (found := draft_block_bytes(config, role))}
    on_each_card = [(BlockCost(size, shape.block_bytes(size), drafts.get(shape, 0)), free) for shape, free in cards]
    budgets = on_each_card or [(row, free_bytes - host_bytes)]
    room = min(cost.blocks(free) for cost, free in budgets)
    affordable = min(cost.blocks(free * config.gpu_memory_utilization) for cost, free in budgets)
    blocks = config.num_gpu_blocks_override or min(affordable, per_request * config.max_num_seqs)
    if blocks > room or host_bytes > free_bytes:
        on_cards = f", and the fullest card has room for {room} blocks" if cards else ""
        raise Refused(
            f"The pools need {readable(row.bytes(blocks))} on the devices and {readable(host_bytes)} on the host, "
            f"but {readable(free_bytes)} of memory is free{on_cards}: "
            "lower --swap-space, --num-cpu-blocks or --num-gpu-blocks-override."
        )
    return PoolSizes(shapes, host_blocks, blocks, shorten_to_fit(config, blocks, whole_bytes))


def host_pool_blocks(config: Config, block_bytes: int) -> int:
    return config.num_cpu_blocks or int((config.swap_space or 0) * GIB) // block_bytes


def kv_shapes(config: Config, spec: "DecoderSpec") -> dict[str, list[KVShape]]:
    """What the built-in runner's workers will report, by role and then rank."""
    return {role: [spec.kv_shape(rank, ranks) for rank in range(ranks)] for role, (_, ranks) in roles(config).items()}


def shorten_to_fit(config: Resolved, blocks: int, block_bytes: int | None = None) -> Default | None:
    """The lower --max-model-len that pools of so many blocks need, if any. A value that the user gave is refused."""
    assert config.max_model_len
    per_request, tokens = math.ceil(config.max_model_len / config.block_size), blocks * config.block_size
    if blocks >= per_request:
        return None
    knob = "--num-gpu-blocks-override" if config.num_gpu_blocks_override else "--gpu-memory-utilization"
    size = f" ({readable(per_request * block_bytes)})" if block_bytes else ""
    lack = f"needs {per_request} blocks{size}, but each pool has {blocks}"
    if not blocks:
        raise Refused(f"One request of {config.max_model_len} tokens {lack}: free some memory, or raise {knob}.")
    if not config.may_shorten:
        raise Refused(
            f"One request of --max-model-len {config.max_model_len} {lack} ({tokens} tokens): "
            f"lower --max-model-len, or raise {knob}."
        )
    reason = f"one request of {config.max_model_len} tokens {lack}; for longer requests, raise {knob}"
    return Default("max_model_len", tokens, reason, logging.WARNING)


def weight_bytes(workers: Sequence[Loaded]) -> int:
    """What each of one card's new workers took to load. They load side by side, so only the sum can be measured."""
    taken = max(each.free_before_bytes or 0 for each in workers) - min(each.free_bytes or 0 for each in workers)
    return max(taken, 0) // len(workers)


def pool_room(config: Config, workers: Sequence[Loaded], slots: int, pools: int) -> int:
    """The bytes for the pool of each new worker on a card, where `pools` of the `slots` have their pool already.

    The other slots get equal shares, so that a worker that is added later finds its own.
    """
    free = min(each.free_bytes or 0 for each in workers)  # The last to load saw the weights of all.
    shares = max(slots - pools, len(workers))
    free -= (shares - len(workers)) * (CONTEXT_BYTES + weight_bytes(workers))
    free -= slots * max(each.working_bytes for each in workers) + reserved_bytes(config, slots)
    return free // shares
