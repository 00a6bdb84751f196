"""The open leases, and what the children are told of each. The router decides when."""

import itertools
import logging
from typing import Protocol

from ipc.leases import Advance, End, Filled, Open, Place, Source
from launcher.control.routing.fleet import Fleet
from launcher.control.routing.hits import Hits
from launcher.control.routing.journal import STRIKES_TO_SUSPECT, Journal, Lease, LeaseState, ReplicaView
from launcher.protocol.names import worker_name

log = logging.getLogger(__name__)


class Outbox(Protocol):
    def send(self, name: str, message: object) -> None: ...


class Leases:
    def __init__(self, block_size: int, outbox: Outbox, fleet: Fleet) -> None:
        self._block_size, self._outbox, self._fleet = block_size, outbox, fleet
        self.by_id: dict[int, Lease] = {}
        self.hits = Hits()
        self._ids = itertools.count(1)

    def open(
        self, journal: Journal, replica: ReplicaView, max_len: int, source: Source | None, *, lends: bool = False
    ) -> Lease:
        lease = Lease(next(self._ids), journal, replica, len(journal.tokens), lends)
        self.by_id[lease.id] = replica.leases[lease.id] = lease
        replica.last_lease = lease.id
        self._fleet.refile(replica)
        if not (source or lends):
            journal.found = {}
        message = Open(
            lease=lease.id,
            replica=replica.name,
            priority=journal.id,
            root=journal.root,
            salted=bool(journal.job.cache_salt),
            tokens=list(journal.tokens),
            max_len=max_len,
            source=source,
            pictures=list(journal.job.pictures),
            private=journal.private,
            lends=lends,
        )
        self.tell_manager(lease, message)
        return lease

    def fill(self, lease: Lease, filled: Filled) -> None:
        journal = lease.journal
        lease.state = LeaseState.SEALED if lease.lends else LeaseState.FILLED
        lease.blocks, lease.count = list(filled.blocks), filled.count
        for tier, tokens in filled.found.items():
            journal.found[tier] = journal.found.get(tier, 0) + tokens
        if not journal.releasing:  # Otherwise its source may have been reused under the copy.
            self.publish(lease)

    def place(self, lease: Lease, max_len: int) -> None:
        journal, job = lease.journal, lease.journal.job
        lease.state = LeaseState.RUNNING
        if journal.first_computed is None:
            self.hits.count((journal.home or lease).replica.role, len(job.prompt), lease.count, journal.found)
            journal.first_computed = lease.count
        journal.first_computed = min(journal.first_computed, lease.count)
        if not journal.has_progress:
            journal.cached_tokens = lease.count
        place = Place(
            lease=lease.id,
            tokens=list(journal.tokens),
            prompt_len=len(job.prompt),
            max_len=max_len,
            end_tokens=job.end_tokens,
            sampling=job.sampling,
            blocks=list(lease.blocks),
            computed=lease.count,
            suspect=journal.strikes >= STRIKES_TO_SUSPECT,
            pictures=list(job.pictures),
        )
        self.tell_worker(lease, place)
        trace(lease, "resumed" if journal.interrupted else "placed")
        lease.replica.totals.resumed += journal.interrupted
        journal.interrupted = False

    def publish(self, lease: Lease) -> None:
        if (full_blocks := lease.count // self._block_size) > lease.blocks_published:
            tokens = lease.journal.tokens
            self.tell_manager(lease, Advance(lease.id, lease.count, tokens[lease.tokens_told :]))
            lease.blocks_published, lease.tokens_told = full_blocks, len(tokens)

    def end(self, lease: Lease) -> None:
        journal = lease.journal
        tokens_read = 0 if journal.private else journal.first_computed or 0
        keep = journal.keep_blocks or not journal.ended
        self.tell_manager(lease, End(lease.id, keep, -(-tokens_read // self._block_size)))
        self.forget(lease)

    def forget(self, lease: Lease) -> None:
        del self.by_id[lease.id], lease.replica.leases[lease.id]
        self._fleet.refile(lease.replica)
        if lease.journal.home is lease:
            lease.journal.home = None
        else:
            lease.journal.donor = None

    def tell_manager(self, lease: Lease, message: object) -> None:
        self._outbox.send(lease.replica.manager, message)

    def tell_worker(self, lease: Lease, message: object) -> None:
        self._outbox.send(worker_name(lease.replica.name, 0), message)


def trace(lease: Lease, what: str) -> None:
    """A line of a request's path."""
    journal, worker = lease.journal, worker_name(lease.replica.name, 0)
    extra = {"request": journal.job.request_id, "source": worker}
    log.debug("%s, with the KV of %d of %d tokens", what, lease.count, len(journal.tokens), extra=extra)
