"""The pools that this cache manager has made: their allocation, their grants and their end."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from cache_manager.block_index import BlockIndex
from cache_manager.copier import Copier
from cache_manager.grants import Grants
from cache_manager.ledger import Ledger
from cache_manager.pools import create_host_pool, create_pool
from cache_manager.pools.interface import DeviceError, Pool
from cache_manager.transfer import HOST
from ipc.kv import KVShape
from ipc.messages import DRAFT, Manage, NoPools, OpenPools, Pools, PoolUsage
from ipc.pulse import Pulse

# One full or bad card must not end the replicas on others. If the harm is wider, the next copy ends this process.
NO_POOL = (MemoryError, OSError, DeviceError)
Rank = TypeVar("Rank")


def with_progress(pulse: Pulse, ranks: Iterable[Rank]) -> Iterator[Rank]:
    """The first pool on a card makes a context there, and a host's cards together can take as long as a hang."""
    for rank in ranks:
        yield rank
        pulse.note_work()


class OwnPools:
    def __init__(self, task: Manage, pulse: Pulse, ledger: Ledger, copier: Copier) -> None:
        self._task, self._pulse, self._ledger, self._copier = task, pulse, ledger, copier
        self.grants = Grants()
        self.ranks: dict[str, list[Pool]] = {}  # by replica, then rank
        self._drafts: dict[str, Pool] = {}  # by replica. Its worker hands out the blocks, and none is ever copied.
        self._devices: dict[str, list[str]] = {}
        self._lacks_host_pool = task.host_blocks > 0
        self._has_opened = False

    def open(self, asked: OpenPools) -> Pools | NoPools:
        """Offer a replica its pools, which are made unless it has them from an earlier start."""
        replica = asked.replica
        if replica not in self.ranks:
            if not self._has_opened:  # Pinning a large host pool can take a minute. The controller keeps the deadline.
                self._pulse.end_watch()
            try:
                self._create(replica, asked.devices)
            except NO_POOL as error:
                return NoPools(replica, str(error) or "it is out of memory", asked.attempt)
            finally:
                self._pulse.begin_watch()
        handles = [pool.handle for pool in self.ranks[replica] if pool.handle]
        pools = Pools(replica, self._task.shapes, handles, asked.attempt)
        self.grants.offer(pools, self._drafts[replica].handle if replica in self._drafts else None)
        return pools

    def close(self, replica: str) -> None:
        """Forget the replica's pools, if it has any here. Their memory is freed once the copier has let go too."""
        for by_replica in (self.ranks, self._drafts, self._devices, self._ledger.pools):
            by_replica.pop(replica, None)
        self.grants.withdraw(replica)

    def describe(self) -> list[PoolUsage]:
        task = self._task

        def usage(tier: str, device: str, index: BlockIndex, shape: KVShape, replica: str | None) -> PoolUsage:
            size = index.size * shape.block_bytes(task.block_size)
            return PoolUsage(tier, device, index.size, size, len(index.holds), index.idle, replica)

        pools = [
            usage("device", device, pool.index, shape, replica)
            for replica, pool in self._ledger.pools.items()
            for device, shape in zip(self._devices[replica], task.shapes, strict=True)
        ]
        if task.draft_shape:
            blocks = task.draft_blocks
            size = blocks * task.draft_shape.block_bytes(task.block_size)
            pools += [PoolUsage(DRAFT, self._devices[each][0], blocks, size, 0, 0, each) for each in self._drafts]
        if task.host_blocks:
            pools.append(usage("host", "cpu", self._ledger.host, task.shapes[0].whole(), None))
        return pools

    def _create(self, replica: str, devices: list[str]) -> None:
        task = self._task
        if self._lacks_host_pool:  # The first replica tells what kind of device it is for.
            pool = create_host_pool(devices[0], f"{task.role}-host", task.shapes[0], task.host_blocks, task.block_size)
            self._copier.add_pool(HOST, [pool])
            self._lacks_host_pool = False
        ranks = [
            create_pool(device, f"{replica}.{rank}", shape, task.device_blocks, task.block_size)
            for rank, (device, shape) in enumerate(with_progress(self._pulse, zip(devices, task.shapes, strict=True)))
        ]
        if task.draft_shape:
            name = f"{replica}.{DRAFT}"
            self._drafts[replica] = create_pool(devices[0], name, task.draft_shape, task.draft_blocks, task.block_size)
        self.ranks[replica], self._devices[replica], self._has_opened = ranks, devices, True
        self._copier.add_pool(replica, ranks)
        self._ledger.add_pool(replica, task.device_blocks)
