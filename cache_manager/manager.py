"""The cache manager's message loop: the I/O around the ledger."""

import logging
import os
import time
from typing import Any, NamedTuple

import zmq

from cache_manager.copier import Copier
from cache_manager.ledger import Ledger
from cache_manager.own_pools import NO_POOL, OwnPools, with_progress
from cache_manager.peers.link import PeerLink
from cache_manager.peers.remote import Remote
from cache_manager.peers.server import PeerServer
from cache_manager.pools import open_pool
from cache_manager.pools.interface import Pool
from cache_manager.stores.link import StoreLink
from cache_manager.stores.protocol import StoreContext
from cache_manager.transfer import Transfer
from ipc.channel import Hub
from ipc.child import IDLE_POLL_MS, Child
from ipc.leases import Survey
from ipc.memory import PoolHandle
from ipc.messages import (
    ClosePools,
    Listening,
    Manage,
    OpenPools,
    PoolClaim,
    Pools,
    PoolsClosed,
    RemotePools,
    Stop,
    Usage,
)

log = logging.getLogger(__name__)
_FLUSH_S = 3.0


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
        self._own = OwnPools(task, child.pulse, self._ledger, self._copier)
        self._mapped: dict[str, list[PoolHandle]] = {}  # other managers' pools, by replica
        self._server = PeerServer(self._peers, self._own.ranks, self._copier.fail) if self._peers else None
        self._closing: list[_Closing] = []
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
                    self._workers.send(incarnation, self._own.grants.claim(incarnation, message))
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
                answer = self._own.open(message)
                self._send_usage()
                self._child.launcher.send(answer)
            case Pools(replica, shapes, handles):
                ranks, size = with_progress(self._child.pulse, zip(handles, shapes, strict=True)), self._task.block_size
                try:
                    self._copier.add_pool(replica, [open_pool(*rank, size, writable=False) for rank in ranks])
                    self._mapped[replica] = handles
                except NO_POOL as error:  # Its owner may have just died. A copy from it will be a miss.
                    log.warning("cannot map the pools of %s: %s", replica, error)
                    self._copier.drop_pool(replica)
            case RemotePools(replica, address):
                assert self._peers
                self._copier.add_remote(replica, Remote(self._peers, replica, address))
            case ClosePools(replica):
                using = [transfer for transfer in self._ledger.moves if replica in transfer.pools]
                self._closing.append(_Closing(replica, self._copier.drop_pool(replica), using))
                self._mapped.pop(replica, None)
                self._own.close(replica)
                self._finish_closing()
            case Stop():
                self._stopping = True
            case _:
                self._ledger.handle(message)

    def _answer_survey(self, epoch: int) -> None:
        launcher, peer_address = self._child.launcher, self._server.address if self._server else ""
        if self._usage:
            launcher.send(self._usage)  # The new controller counts from these figures on.
        replicas = list(self._own.ranks)
        launcher.send(Listening(epoch, self._workers.address, peer_address, replicas, self._ledger.survey()))
        for pool in self._ledger.pools.values():
            pool.index.report_all()

    def _finish_closing(self) -> None:
        under_way = self._ledger.moves.keys()
        for closing in [each for each in self._closing if under_way.isdisjoint(each.transfers)]:
            self._closing.remove(closing)
            closing.ranks.clear()
            self._child.launcher.send(PoolsClosed(closing.replica))

    def _send_output(self) -> None:
        ledger, launcher = self._ledger, self._child.launcher
        for replica, grown in ledger.to_workers:
            if leader := self._own.grants.leader(replica):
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
        pools = self._own.describe()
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
