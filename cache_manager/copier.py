"""Carries out the ledger's transfers, on threads beside the message loop."""

import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cache_manager.peers.remote import Remote
from cache_manager.pools.copies import copy_blocks
from cache_manager.pools.cpu import populate
from cache_manager.pools.interface import DeviceError, Pool
from cache_manager.stores.link import StoreLink
from cache_manager.stores.protocol import Bytes
from cache_manager.transfer import Location, Transfer

log = logging.getLogger(__name__)
_THREADS = 4
_POPULATE_AHEAD_BYTES = 128 << 20


class Copier:
    """Its queues are bounded by the pools, since every transfer holds blocks."""

    def __init__(self, store: StoreLink | None) -> None:
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._store = store
        self._pools: dict[str, list[Pool]] = {}  # one for each rank
        self._remotes: dict[str, Remote] = {}
        self._populated: dict[str, int] = {}
        self._done: deque[tuple[Transfer, bool, int]] = deque()
        self._fatal: BaseException | None = None
        # Separate lanes, so that no slow store, other host or page fault holds up a copy between pools.
        self._copy_lane = ThreadPoolExecutor(_THREADS, "copy")
        self._read_lane = ThreadPoolExecutor(_THREADS, "store-read")
        self._page_lane = ThreadPoolExecutor(1, "populate")

    def add_pool(self, name: str, ranks: list[Pool]) -> None:
        self.drop_pool(name)
        self._pools[name] = ranks

    def add_remote(self, name: str, remote: Remote) -> None:
        if name not in self._remotes or self._remotes[name].address != remote.address:
            self.drop_pool(name)
            self._remotes[name] = remote

    def drop_pool(self, name: str) -> list[Pool]:
        """Fetches from a remote one fail now. A local one is returned, and lasts while transfers use it."""
        self._populated.pop(name, None)
        if remote := self._remotes.pop(name, None):
            remote.close()
        return self._pools.pop(name, [])

    @property
    def blocked_links(self) -> list[str]:
        """The replicas on other hosts from which nothing gets through."""
        return [name for name, remote in self._remotes.items() if remote.is_blocked]

    def populate_ahead(self, name: str, highest_taken: int) -> None:
        """Touch pages before a step does: in a VM, the first touch is slow. Untouched blocks cost no memory."""
        ranks, first = self._pools[name], self._populated.get(name, 0)
        if ranks[0].device != "cpu":
            return
        blocks = ranks[0].array.shape[2]
        end = highest_taken + 1 + _POPULATE_AHEAD_BYTES * blocks // ranks[0].array.nbytes
        if first < min(end, blocks):
            self._populated[name] = end
            for pool in ranks:
                self._page_lane.submit(populate, pool.array, first, end)

    def start(self, transfer: Transfer) -> None:
        """A transfer has at most one source on another host."""
        remote = next((self._remotes[at.pool] for at, _ in transfer.copies if at.pool in self._remotes), None)
        pools = {name: self._pools[name] for name in transfer.pools if name in self._pools}
        run = partial(self._guarded, self._copy, transfer, pools, remote)
        if remote:
            remote.submit(transfer, run)
        else:
            self._copy_lane.submit(run)

    def fail(self, error: BaseException) -> None:
        """From any thread: have `finished` raise this, which ends the process."""
        self._fatal = error
        os.eventfd_write(self.wakeup_fd, 1)

    def finished(self) -> Iterator[tuple[Transfer, bool, int]]:
        """Each ended transfer, whether its copies succeeded, and how many blocks the store had."""
        if self._fatal:
            raise self._fatal
        while self._done:
            yield self._done.popleft()

    def _guarded(self, stage: Callable[..., None], transfer: Transfer, *arguments: object) -> None:
        try:
            stage(transfer, *arguments)
        except DeviceError as error:
            self.fail(error)
        except Exception as error:
            source = transfer.copies[-1][0].pool if transfer.copies else "the store"
            expected = isinstance(error, OSError)
            log.warning("a copy from %s failed, and counts as a miss: %s", source, error, exc_info=not expected)
            self._end(transfer, False, 0)

    def _copy(self, transfer: Transfer, pools: dict[str, list[Pool]], remote: Remote | None) -> None:
        # One batch after another, since a block is spilled before it is filled again.
        for (source, target), copies in itertools.groupby(transfer.copies, lambda copy: (copy[0].pool, copy[1].pool)):
            pairs = [(start.block, to.block) for start, to in copies]
            if source in pools:
                copy_blocks(pools[source], pools[target], pairs)
            elif remote:
                remote.fetch(pools[target], pairs)
            else:
                raise FileNotFoundError("its pools have gone")
            transfer.progress += 1
        if transfer.read:
            self._read_lane.submit(self._guarded, self._use_store, transfer, pools)
        else:
            self._use_store(transfer, pools)

    def _use_store(self, transfer: Transfer, pools: dict[str, list[Pool]]) -> None:
        """A stored block passes through the link's buffer, which is seen here as a pool of one block."""

        def take(places: list[Location], i: int, payload: Bytes) -> None:
            copy_blocks([Pool("cpu", payload[:, :, None])], pools[places[i].pool], [(0, places[i].block)])
            transfer.progress += 1

        def give(places: list[Location], i: int, payload: Bytes) -> None:
            copy_blocks(pools[places[i].pool], [Pool("cpu", payload[:, :, None])], [(places[i].block, 0)])

        blocks_read = 0
        if self._store and (read := transfer.read):
            blocks_read = self._store.read(read.run, partial(take, read.places))
        if self._store and (write := transfer.write):
            self._store.write(write.run, partial(give, write.places))
        self._end(transfer, True, blocks_read)

    def _end(self, transfer: Transfer, copied: bool, blocks_read: int) -> None:
        self._done.append((transfer, copied, blocks_read))
        os.eventfd_write(self.wakeup_fd, 1)
