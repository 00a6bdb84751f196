"""The cache manager's message loop: the I/O around the ledger."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import zmq

from cache_manager.block_index import BlockIndex
from cache_manager.copier import Copier
from cache_manager.grants import Grants
from cache_manager.ledger import Ledger
from cache_manager.peers.link import PeerLink
from cache_manager.peers.remote import Remote
from cache_manager.peers.server import PeerServer
from cache_manager.pools import create_host_pool, create_pool, open_pool
from cache_manager.pools.interface import DeviceError, Pool
from cache_manager.stores.link import StoreLink
from cache_manager.stores.protocol import StoreContext
from cache_manager.transfer import HOST, Transfer
from ipc.channel import Hub
from ipc.child import IDLE_POLL_MS, Child
from ipc.kv import KVShape
from ipc.leases import Survey
from ipc.memory import PoolHandle
from ipc.messages import (
    DRAFT,
    ClosePools,
    Listening,
    Manage,
    NoPools,
    OpenPools,
    PoolClaim,
    Pools,
    PoolsClosed,
    PoolUsage,
    RemotePools,
    Stop,
    Usage,
)

log = logging.getLogger(__name__)
_FLUSH_S = 3.0
# One full or bad card must not end the replicas on others. If the harm is wider, the next copy ends this process.
_NO_POOL = (MemoryError, OSError, DeviceError)
Rank = TypeVar("Rank")


class _Closing(NamedTuple):
    replica: str
    ranks: list[Pool]  # kept, so that their memory is freed on this thread, and before the controller hears of it
    transfers: list[Transfer]  # that still use them


class CacheManager:
    def __init__(self, child: Child, task: Manage) -> None:
        self._child, self._task = child, task
        self._workers = Hub()
        # Before the store, whose thread must not see the environment that starts Mooncake's engine.
        self._peers = PeerLink(task.peers, task.shapes[0], task.block_size) if task.peers else None
        self._store = None
        if task.store_backend:
            context = StoreContext(task.store_url, task.model_identity, task.role, task.block_size, task.shapes)
            self._store = StoreLink(task.store_backend, context)
        self._ledger = Ledger(task.block_size, task.host_blocks, self._store is not None)
        self._copier = Copier(self._store)
        self._grants = Grants()
        self._own: dict[str, list[Pool]] = {}  # by replica, then rank
        self._mapped: dict[str, list[PoolHandle]] = {}  # other managers' pools, by replica
        self._drafts: dict[str, Pool] = {}  # by replica. Its worker hands out the blocks, and none is ever copied.
        self._server = PeerServer(self._peers, self._own, self._copier.fail) if self._peers else None
        self._devices: dict[str, list[str]] = {}
        self._closing: list[_Closing] = []
        self._lacks_host_pool = task.host_blocks > 0
        self._usage: Usage | None = None
        self._stopping = False

    def run(self) -> None:
        launcher, ledger = self._child.launcher, self._ledger
        poller = zmq.Poller()
        for source in (launcher.socket, self._workers.socket, self._copier.wakeup_fd):
            poller.register(source, zmq.POLLIN)
        self._obey(self._child.expect(Survey))
        while not self._stopping or ledger.moves:  # The launcher keeps the deadline.
            ready = dict(poller.poll(IDLE_POLL_MS))
            self._child.pulse.note_work()
            if not ready and not ledger.leases and not ledger.moves and self._usage and self._is_current(self._usage):
                continue
            if self._copier.wakeup_fd in ready:
                os.eventfd_read(self._copier.wakeup_fd)
            for result in self._copier.finished():
                ledger.finish(*result)
            for message in launcher.receive():
                self._obey(message)
            for incarnation, message in self._workers.receive():
                if isinstance(message, PoolClaim):
                    self._workers.send(incarnation, self._grants.claim(incarnation, message))
                else:
                    ledger.handle(message)
            ledger.settle(time.monotonic())
            self._finish_closing()
            self._send_output()
        if self._store:
            self._store.close(_FLUSH_S)

    def _obey(self, message: Any) -> None:
        match message:
            case Survey(epoch):
                self._answer_survey(epoch)
            case Manage():
                pass  # A new controller cannot know that this process has its task.
            case Pools(replica, _, handles) if self._mapped.get(replica) == handles:
                pass  # Nor can it know that these pools are mapped already.
            case OpenPools():
                answer = self._open(message)
                self._send_usage()
                self._child.launcher.send(answer)
            case Pools(replica, shapes, handles):
                ranks, size = self._with_progress(zip(handles, shapes, strict=True)), self._task.block_size
                try:
                    self._copier.add_pool(replica, [open_pool(*rank, size, writable=False) for rank in ranks])
                    self._mapped[replica] = handles
                except _NO_POOL as error:  # Its owner may have just died. A copy from it will be a miss.
                    log.warning("cannot map the pools of %s: %s", replica, error)
                    self._copier.drop_pool(replica)
            case RemotePools(replica, address):
                assert self._peers
                self._copier.add_remote(replica, Remote(self._peers, replica, address))
            case ClosePools(replica):
                using = [transfer for transfer in self._ledger.moves if replica in transfer.pools]
                self._closing.append(_Closing(replica, self._copier.drop_pool(replica), using))
                self._mapped.pop(replica, None)
                self._drafts.pop(replica, None)
                self._ledger.pools.pop(replica, None)
                self._own.pop(replica, None)
                self._finish_closing()
            case Stop():
                self._stopping = True
            case _:
                self._ledger.handle(message)

    def _answer_survey(self, epoch: int) -> None:
        launcher, peer_address = self._child.launcher, self._server.address if self._server else ""
        if self._usage:
            launcher.send(self._usage)  # The new controller counts from these figures on.
        launcher.send(Listening(epoch, self._workers.address, peer_address, list(self._own), self._ledger.survey()))
        for pool in self._ledger.pools.values():
            pool.index.report_all()

    def _open(self, asked: OpenPools) -> Pools | NoPools:
        replica, pulse = asked.replica, self._child.pulse
        if replica not in self._own:
            if not self._devices:  # Pinning a large host pool can take a minute. The controller keeps the deadline.
                pulse.end_watch()
            try:
                self._create(replica, asked.devices)
            except _NO_POOL as error:
                return NoPools(replica, str(error) or "it is out of memory", asked.attempt)
            finally:
                pulse.begin_watch()
        handles = [pool.handle for pool in self._own[replica] if pool.handle]
        pools = Pools(replica, self._task.shapes, handles, asked.attempt)
        self._grants.offer(pools, self._drafts[replica].handle if replica in self._drafts else None)
        return pools

    def _create(self, replica: str, devices: list[str]) -> None:
        task = self._task
        if self._lacks_host_pool:  # The first replica tells what kind of device it is for.
            pool = create_host_pool(devices[0], f"{task.role}-host", task.shapes[0], task.host_blocks, task.block_size)
            self._copier.add_pool(HOST, [pool])
            self._lacks_host_pool = False
        ranks = [
            create_pool(device, f"{replica}.{rank}", shape, task.device_blocks, task.block_size)
            for rank, (device, shape) in enumerate(self._with_progress(zip(devices, task.shapes, strict=True)))
        ]
        if task.draft_shape:
            name = f"{replica}.{DRAFT}"
            self._drafts[replica] = create_pool(devices[0], name, task.draft_shape, task.draft_blocks, task.block_size)
        self._own[replica] = ranks
        self._copier.add_pool(replica, ranks)
        self._ledger.add_pool(replica, task.device_blocks)
        self._devices[replica] = devices

    def _with_progress(self, ranks: Iterable[Rank]) -> Iterator[Rank]:
        """The first pool on a card makes a context there, and a host's cards together can take as long as a hang."""
        for rank in ranks:
            yield rank
            self._child.pulse.note_work()

    def _finish_closing(self) -> None:
        for closing in [each for each in self._closing if not any(map(self._ledger.moves.get, each.transfers))]:
            self._closing.remove(closing)
            closing.ranks.clear()
            self._child.launcher.send(PoolsClosed(closing.replica))

    def _send_output(self) -> None:
        ledger, launcher = self._ledger, self._child.launcher
        for replica, grown in ledger.to_workers:
            if leader := self._grants.leader(replica):
                self._workers.send(leader, grown)
        for message in ledger.to_controller:
            launcher.send(message)
        for transfer in ledger.to_copier:
            self._copier.start(transfer)
        ledger.to_workers, ledger.to_controller, ledger.to_copier = [], [], []
        ledger.host.take_changes()  # Only the device pools' keys guide routing.
        for replica, pool in ledger.pools.items():
            self._copier.populate_ahead(replica, pool.index.highest_taken)
            if changes := pool.index.take_changes():
                launcher.send(changes)
        self._send_usage()

    def _send_usage(self) -> None:
        def describe(tier: str, device: str, index: BlockIndex, shape: KVShape, replica: str | None) -> PoolUsage:
            size = index.size * shape.block_bytes(self._task.block_size)
            return PoolUsage(tier, device, index.size, size, len(index.holds), index.idle, replica)

        pools = [
            describe("device", device, pool.index, shape, replica)
            for replica, pool in self._ledger.pools.items()
            for device, shape in zip(self._devices[replica], self._task.shapes, strict=True)
        ]
        if draft_shape := self._task.draft_shape:
            blocks = self._task.draft_blocks
            size = blocks * draft_shape.block_bytes(self._task.block_size)
            pools += [PoolUsage(DRAFT, self._devices[each][0], blocks, size, 0, 0, each) for each in self._drafts]
        if self._task.host_blocks:
            pools.append(describe("host", "cpu", self._ledger.host, self._task.shapes[0].whole(), None))
        tiers = self._ledger.tiers.usage(self._task.shapes[0].whole().block_bytes(self._task.block_size))
        usage = Usage(
            pools, self._store_state, tiers, self._dropped_frames, self._copier.blocked_links, self._ledger.stuck_copies
        )
        if usage != self._usage:
            self._usage = usage
            self._child.launcher.send(usage)

    def _is_current(self, usage: Usage) -> bool:
        """Whether the figures that change without a message still hold."""
        return (usage.store_state, usage.dropped_frames) == (self._store_state, self._dropped_frames)

    @property
    def _store_state(self) -> str | None:
        return self._store.state if self._store and not self._store.is_opening else None

    @property
    def _dropped_frames(self) -> int:
        return self._peers.dropped_frames if self._peers else 0
