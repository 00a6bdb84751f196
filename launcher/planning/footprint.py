"""What a host's replicas take of its cards and its memory, as far as that is known before a worker has loaded.

It leaves out what only a worker can measure, such as its steps' working memory. So what does not fit here cannot
start, while what barely fits may still get a lower --max-model-len, or be refused, once the workers report.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from launcher.devices.inventory import Inventory
from launcher.devices.machine import free_memory, free_swap
from launcher.planning.packed_weights import packed_bytes
from launcher.planning.plan import ReplicaPlan, worker_name
from launcher.planning.sizing import BlockCost, draft_block_bytes, host_pool_blocks, shorten_to_fit
from launcher.settings.config import Config
from launcher.settings.rules import CONTEXT_BYTES, Resolved, reserved_bytes
from worker.models.spec import describe


@dataclass(frozen=True)
class Worker:
    name: str
    weight_bytes: int  # with the draft model's, if it runs that
    block_bytes: int
    draft_block_bytes: int


@dataclass(frozen=True)
class Memory:
    """A card's, or the host's."""

    device: str | None  # None for the host
    size_bytes: int | None  # of the whole card, if it is known; or what the host has free
    weight_bytes: int
    reserved_bytes: int  # a card's reserves, or the host pools
    pools: BlockCost  # of those that lie in it


class Footprint:
    """For the built-in runner. `card_sizes` is by device, and `free_bytes` is the host's."""

    def __init__(
        self,
        config: Resolved,
        model_config: dict[str, Any],
        replicas: list[ReplicaPlan],
        inventory: Inventory,
        card_sizes: dict[str, int],
        free_bytes: int,
    ) -> None:
        assert config.max_model_len
        self.config, self.inventory, self.spec = config, inventory, describe(model_config)
        # The host keeps one copy for each number of ranks, whichever replicas and roles have that number.
        rank_counts = sorted({len(plan.devices) for plan in replicas})
        self.copies = {ranks: packed_bytes(model_config, config.device, ranks) for ranks in rank_counts}
        draft_weights = packed_bytes(config.draft.config, config.device, 1)[0] if config.draft else 0
        self.workers: dict[str, list[Worker]] = defaultdict(list)  # by device
        for plan in replicas:
            for rank, device in enumerate(plan.devices):
                ranks = len(plan.devices)
                block_bytes = self.spec.kv_shape(rank, ranks).block_bytes(config.block_size)
                draft_bytes = draft_block_bytes(config, plan.role, rank)
                weights = self.copies[ranks][rank] + (draft_weights if draft_bytes else 0)
                self.workers[device].append(Worker(worker_name(plan.name, rank), weights, block_bytes, draft_bytes))

        is_cpu, whole_bytes = config.device == "cpu", self.spec.kv_shape(0, 1).block_bytes(config.block_size)
        self.cards = {} if is_cpu else {device: self._card(device, card_sizes.get(device)) for device in self.workers}
        host_pools = len({plan.role for plan in replicas}) * host_pool_blocks(config, whole_bytes) * whole_bytes
        workers = [worker for each in self.workers.values() for worker in each]
        weights = sum(map(sum, self.copies.values()))
        if any(each.draft_block_bytes for each in workers):
            weights += draft_weights
        self.host = Memory(None, free_bytes, weights, host_pools, self.pools_of(workers if is_cpu else []))

        self.max_model_len, blocks = config.max_model_len, config.num_gpu_blocks_override
        if config.may_shorten and not blocks:  # Memory that holds no request at all is not mended by a lower length.
            lengths = [length for each in self.memories if each.size_bytes and (length := self.longest(each))]
            blocks = self._blocks(min(lengths, default=config.max_model_len))
        self.shortened = shorten_to_fit(config, blocks) if blocks else None
        if self.shortened:
            self.max_model_len = self.shortened.value

    @property
    def memories(self) -> list[Memory]:
        return [*self.cards.values(), self.host]

    def pools_of(self, workers: list[Worker]) -> BlockCost:
        own, drafts = sum(each.block_bytes for each in workers), sum(each.draft_block_bytes for each in workers)
        return BlockCost(self.config.block_size, own, drafts)

    def request_bytes(self, pools: BlockCost) -> int:
        """The KV of one longest request."""
        return pools.bytes(self._blocks(self.max_model_len))

    def needed_bytes(self, memory: Memory) -> int:
        """The least size that fits. Pools get only --gpu-memory-utilization of what the rest leaves."""
        assert self.config.gpu_memory_utilization
        if blocks := self.config.num_gpu_blocks_override:
            pools = memory.pools.bytes(blocks)
        else:
            pools = math.ceil(self.request_bytes(memory.pools) / self.config.gpu_memory_utilization)
        return memory.weight_bytes + memory.reserved_bytes + pools

    def fits(self, memory: Memory) -> bool | None:
        return None if memory.size_bytes is None else self.longest(memory) >= self.max_model_len

    def longest(self, memory: Memory) -> int:
        """The highest --max-model-len, up to the plan's, that a memory of known size has room for. It may be 0."""
        assert memory.size_bytes is not None and self.config.gpu_memory_utilization
        left = memory.size_bytes - memory.weight_bytes - memory.reserved_bytes
        if left < 0 or not memory.pools.block_bytes or self.config.num_gpu_blocks_override:
            return self.max_model_len if self.needed_bytes(memory) <= memory.size_bytes else 0
        blocks = memory.pools.blocks(left * self.config.gpu_memory_utilization)
        return min(blocks * self.config.block_size, self.max_model_len)

    def longest_on_cards_of(self, size_bytes: int) -> int:
        return min(self.longest(replace(card, size_bytes=size_bytes)) for card in self.cards.values())

    def _blocks(self, tokens: int) -> int:
        return math.ceil(tokens / self.config.block_size)

    def _card(self, device: str, size_bytes: int | None) -> Memory:
        """As in `pool_room`, each slot's pool gets an equal share, and a slot with no worker is kept free for one."""
        workers, slots = self.workers[device], self.inventory.slots(device)
        weights = sum(worker.weight_bytes for worker in workers)
        reserved = card_reserves(self.config, slots) + (slots - len(workers)) * weights // len(workers)
        largest = max(workers, key=lambda worker: worker.block_bytes + worker.draft_block_bytes)
        return Memory(device, size_bytes, weights, reserved, self.pools_of([largest] * slots))


def card_reserves(config: Config, slots: int) -> int:
    return 0 if config.device == "cpu" else slots * CONTEXT_BYTES + reserved_bytes(config, slots)


def host_room(config: Config) -> int:
    """With cards, the host's copy of the weights is read only at a start, so it may lie in swap."""
    return free_memory() + (0 if config.device == "cpu" else free_swap())
