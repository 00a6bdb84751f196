"""Carries out the ledger's transfers, on threads beside the message loop."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_manager.pools.cpu import populate
from cache_manager.stores.link import StoreLink
from cache_manager.transfer import Transfer
from ipc.kv import KVShape

log = logging.getLogger(__name__)
_THREADS = 4
_POPULATE_AHEAD_BYTES = 128 << 20


class Shard(NamedTuple):
    """Some of the heads: one rank's pool, or one block of it."""

    first_head: int
    array: NDArray[np.uint8]  # heads are the last axis but one

    def block(self, block: int) -> "Shard":
        return Shard(self.first_head, self.array[:, :, block])


def copy_heads(sources: list[Shard], targets: list[Shard]) -> None:
    """Give each target its heads, however the two sides divide them among ranks."""
    for target in targets:
        head, end = target.first_head, target.first_head + target.array.shape[-2]
        for source in sources:
            stop = min(end, source.first_head + source.array.shape[-2])
            if source.first_head <= head < stop:
                part = source.array[:, :, head - source.first_head : stop - source.first_head]
                target.array[:, :, head - target.first_head : stop - target.first_head] = part
                head = stop
        if head != end:
            raise ValueError(f"no rank of the source holds KV head {head}")


class Copier:
    """Its queues are bounded by the pools, since every transfer holds blocks."""

    def __init__(self, store: StoreLink | None) -> None:
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._store = store
        self._pools: dict[str, list[Shard]] = {}
        self._populated: dict[str, int] = {}
        self._done: deque[tuple[Transfer, bool, int]] = deque()
        # Separate lanes, so that neither a slow store nor page faults hold up a copy between pools.
        self._copy_lane = ThreadPoolExecutor(_THREADS, "copy")
        self._read_lane = ThreadPoolExecutor(_THREADS, "store-read")
        self._page_lane = ThreadPoolExecutor(1, "populate")

    def add_pool(self, name: str, shapes: list[KVShape], arrays: list[NDArray[np.uint8]]) -> None:
        self._pools[name] = [Shard(shape.first_head, array) for shape, array in zip(shapes, arrays, strict=True)]

    def drop_pool(self, name: str) -> None:
        """It is unmapped once the transfers that use it have ended."""
        self._pools.pop(name, None)
        self._populated.pop(name, None)

    def populate_ahead(self, name: str, highest_taken: int) -> None:
        """Touch pages before a step does: in a VM, the first touch is slow. Untouched blocks cost no memory."""
        shards, first = self._pools[name], self._populated.get(name, 0)
        end = highest_taken + 1 + _POPULATE_AHEAD_BYTES // shards[0].block(0).array.nbytes
        if first < min(end, shards[0].array.shape[2]):
            self._populated[name] = end
            for shard in shards:
                self._page_lane.submit(populate, shard.array, first, end)

    def start(self, transfer: Transfer) -> None:
        (self._read_lane if transfer.read else self._copy_lane).submit(self._run, transfer, dict(self._pools))

    def finished(self) -> Iterator[tuple[Transfer, bool, int]]:
        """Each ended transfer, whether its copies succeeded, and how many blocks the store had."""
        while self._done:
            yield self._done.popleft()

    def _run(self, transfer: Transfer, pools: dict[str, list[Shard]]) -> None:
        def shards(place: tuple[str, int]) -> list[Shard]:
            return [shard.block(place[1]) for shard in pools[place[0]]]

        copied, blocks_read = True, 0
        try:
            for source, target in transfer.copies:
                copy_heads(shards(source), shards(target))
            if self._store and (read := transfer.read):
                blocks_read = self._store.read(
                    read.run, lambda i, payload: copy_heads([Shard(0, payload)], shards(read.places[i]))
                )
            if self._store and (write := transfer.write):
                self._store.write(
                    write.run, lambda i, payload: copy_heads(shards(write.places[i]), [Shard(0, payload)])
                )
        except Exception:
            log.exception("a copy failed, and counts as a miss")
            copied = False
        self._done.append((transfer, copied, blocks_read))
        os.eventfd_write(self.wakeup_fd, 1)
