"""The cache manager's message loop: the I/O around the ledger."""

import logging
import os
import time

import zmq

from cache_manager.block_index import BlockIndex
from cache_manager.copier import Copier
from cache_manager.grants import Grants
from cache_manager.ledger import Ledger
from cache_manager.pools.cpu import create_pool, map_pool
from cache_manager.stores.link import StoreLink
from cache_manager.stores.protocol import StoreContext
from cache_manager.transfer import HOST
from ipc.channel import Hub
from ipc.child import IDLE_POLL_MS, Child
from ipc.kv import KVShape
from ipc.leases import Advance, End, Feed, KeyChanges, Open
from ipc.memory import Memfd
from ipc.messages import Claim, ClosePools, Listening, Manage, OpenPools, Pools, PoolUsage, Stop, Usage

log = logging.getLogger(__name__)
_FLUSH_S = 3.0


class CacheManager:
    def __init__(self, child: Child, task: Manage) -> None:
        self._child, self._task = child, task
        self._workers = Hub()
        self._store = None
        if task.store_backend:
            context = StoreContext(task.store_url, task.model_identity, task.role, task.block_size, task.shapes)
            self._store = StoreLink(task.store_backend, context)
        self._ledger = Ledger(task.block_size, task.host_blocks, self._store is not None)
        self._copier = Copier(self._store)
        self._grants = Grants()
        self._memfds: dict[str, list[Memfd]] = {}
        self._devices: dict[str, list[str]] = {}
        self._usage: Usage | None = None
        self._stopping = False
        if task.host_blocks:
            self._create(HOST, [f"{task.role}-host"], [task.shapes[0].whole()], task.host_blocks)

    def run(self) -> None:
        launcher, ledger = self._child.launcher, self._ledger
        poller = zmq.Poller()
        for source in (launcher.socket, self._workers.socket, self._copier.wakeup_fd):
            poller.register(source, zmq.POLLIN)
        launcher.send(Listening(self._workers.address))
        self._child.pulse.begin_watch()
        while not self._stopping or ledger.moves:  # The launcher keeps the deadline.
            if self._copier.wakeup_fd in dict(poller.poll(IDLE_POLL_MS)):
                os.eventfd_read(self._copier.wakeup_fd)
            self._child.pulse.note_work()
            for result in self._copier.finished():
                ledger.finish(*result)
            for message in launcher.receive():
                self._obey(message)
            for incarnation, message in self._workers.receive():
                if isinstance(message, Claim):
                    self._workers.send(incarnation, self._grants.claim(incarnation, message))
                else:
                    ledger.handle(message)
            ledger.settle(time.monotonic())
            self._send_output()
        if self._store:
            self._store.close(_FLUSH_S)

    def _obey(self, message: Open | Feed | Advance | End | OpenPools | Pools | ClosePools | Stop) -> None:
        match message:
            case OpenPools(replica, devices, attempt):
                if replica not in self._memfds:
                    names = [f"{replica}.{rank}" for rank in range(len(devices))]
                    self._create(replica, names, self._task.shapes, self._task.device_blocks)
                    self._ledger.add_pool(replica, self._task.device_blocks)
                    self._devices[replica] = devices
                pools = Pools(replica, self._task.shapes, [memfd.handle for memfd in self._memfds[replica]], attempt)
                self._grants.offer(pools)
                self._send_usage()
                self._child.launcher.send(pools)
            case Pools():
                try:
                    self._map(message, writable=False)
                except OSError as error:  # Its owner has just died. A copy from it will be a miss.
                    log.warning("cannot map the pools of %s: %s", message.replica, error)
            case ClosePools(replica):
                self._copier.drop_pool(replica)
                self._ledger.pools.pop(replica, None)
                self._memfds.pop(replica, None)
            case Stop():
                self._stopping = True
            case _:
                self._ledger.handle(message)

    def _create(self, pool: str, names: list[str], shapes: list[KVShape], blocks: int) -> None:
        size = self._task.block_size
        self._memfds[pool] = [create_pool(name, shape, blocks, size) for name, shape in zip(names, shapes, strict=True)]
        self._map(Pools(pool, shapes, [memfd.handle for memfd in self._memfds[pool]]), writable=True)

    def _map(self, pools: Pools, *, writable: bool) -> None:
        shards = zip(pools.handles, pools.shapes, strict=True)
        arrays = [map_pool(handle, shape, self._task.block_size, writable=writable) for handle, shape in shards]
        self._copier.add_pool(pools.replica, pools.shapes, arrays)

    def _send_output(self) -> None:
        ledger, launcher = self._ledger, self._child.launcher
        for replica, grown in ledger.to_workers:
            if leader := self._grants.leader(replica):
                self._workers.send(leader, grown)
        for message in ledger.to_launcher:
            launcher.send(message)
        for transfer in ledger.to_copier:
            self._copier.start(transfer)
        ledger.to_workers, ledger.to_launcher, ledger.to_copier = [], [], []
        ledger.host.changed_keys.clear()
        for replica, pool in ledger.pools.items():
            index = pool.index
            self._copier.populate_ahead(replica, index.highest_taken)
            if changed := index.changed_keys:
                gained = {key for key in changed if key in index.block_of}
                launcher.send(KeyChanges(replica, list(gained), list(changed - gained)))
                changed.clear()
        self._send_usage()

    def _send_usage(self) -> None:
        def describe(tier: str, device: str, index: BlockIndex, shape: KVShape) -> PoolUsage:
            size = index.size * shape.block_bytes(self._task.block_size)
            return PoolUsage(tier, device, index.size, size, len(index.holds), index.idle)

        pools = [
            describe("device", device, pool.index, shape)
            for replica, pool in self._ledger.pools.items()
            for device, shape in zip(self._devices[replica], self._task.shapes, strict=True)
        ]
        if self._task.host_blocks:
            pools.append(describe("host", "cpu", self._ledger.host, self._task.shapes[0].whole()))
        usage = Usage(pools, self._store.state if self._store else None)
        if usage != self._usage:
            self._usage = usage
            self._child.launcher.send(usage)
