"""Opens, places and ends leases, and tells the workers and cache managers. `Placement` decides when."""

import logging
import math
from collections.abc import Mapping

from ipc.leases import Advance, End, Filled, Open, Place, Source
from launcher.control.effects import Effects
from launcher.control.journal import STRIKES_TO_SUSPECT, Journal, Lease, LeaseState
from launcher.control.routing.fairness import Fairness
from launcher.control.routing.fleet import Fleet
from launcher.control.routing.hits import count_hits
from launcher.control.state import State
from launcher.control.units import Replica
from launcher.protocol.events import LogLine
from launcher.protocol.jobs import Waypoint, WaypointKind


class Leases:
    def __init__(self, state: State, effects: Effects, fleets: Mapping[int, Fleet], fairness: Fairness) -> None:
        self._state, self._effects, self._fleets, self._fairness = state, effects, fleets, fairness
        self._block_size = state.config.block_size

    def open(
        self, journal: Journal, replica: Replica, max_len: int, source: Source | None, *, lends: bool = False
    ) -> Lease:
        lease = self.add(Lease(self._state.new_id(), journal, replica, len(journal.tokens), lends))
        replica.last_lease = lease.id
        if not (source or lends):
            journal.found = {}
        message = Open(
            lease=lease.id,
            replica=replica.name,
            arrival=journal.id,
            root=journal.root,
            salted=bool(journal.job.cache_salt),
            tokens=list(journal.tokens),
            max_len=max_len,
            source=source,
            pictures=list(journal.job.pictures),
            private=journal.private,
            lends=lends,
            job=0 if lends else journal.job_id,
            owner=journal.owner,
            blocks_owed=journal.blocks_owed,
        )
        self.tell_manager(lease, message)
        return lease

    def add(self, lease: Lease) -> Lease:
        self._state.leases[lease.id] = lease.replica.leases[lease.id] = lease
        self._fleets[lease.replica.model].refile(lease.replica)
        return lease

    def fill(self, lease: Lease, filled: Filled) -> None:
        journal = lease.journal
        lease.state = LeaseState.SEALED if lease.lends else LeaseState.FILLED
        lease.blocks, lease.count = list(filled.blocks), filled.count
        journal.charged = max(journal.charged, lease.count)
        for tier, tokens in filled.found.items():
            journal.found[tier] = journal.found.get(tier, 0) + tokens
        if not journal.releasing:  # Otherwise its source may have been reused under the copy.
            self.publish(lease)

    def place(self, lease: Lease, max_len: int) -> None:
        journal, job = lease.journal, lease.journal.job
        lease.state, journal.request.has_begun = LeaseState.RUNNING, True
        self._state.queue.deadlines.pop(journal.request, None)
        if journal.first_computed is None:
            count_hits(self._state, (journal.home or lease).replica.role, len(job.prompt), lease.count, journal.found)
            journal.first_computed = lease.count
        journal.first_computed = min(journal.first_computed, lease.count)
        if not journal.has_progress and journal.cached_tokens != lease.count:
            journal.cached_tokens = lease.count
            self._effects.tell_job(journal, journal.notes)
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
            owner=journal.owner,
        )
        self.tell_worker(lease, place)
        self.trace(lease, "resumed" if journal.interrupted else "placed")
        if journal.interrupted:
            self._state.tally("replica", lease.replica.name)["resumed"] += 1
        journal.interrupted = False

    def publish(self, lease: Lease, *, is_last: bool = False) -> None:
        """Tell the cache manager of the lease's new full blocks, which makes them findable by other jobs."""
        self._fairness.charge(lease)
        if (full_blocks := lease.count // self._block_size) > lease.blocks_published or is_last:
            tokens = lease.journal.tokens
            self.tell_manager(lease, Advance(lease.id, lease.count, tokens[lease.tokens_told :], is_last))
            lease.blocks_published, lease.tokens_told = full_blocks, len(tokens)

    def end(self, lease: Lease) -> None:
        journal = lease.journal
        tokens_read = 0 if journal.private else journal.first_computed or 0
        keep = journal.keep_blocks or not journal.ended
        self.tell_manager(lease, End(lease.id, keep, math.ceil(tokens_read / self._block_size)))
        self.forget(lease)

    def forget(self, lease: Lease) -> None:
        """Drop a lease without telling its cache manager."""
        del self._state.leases[lease.id], lease.replica.leases[lease.id]
        self._fleets[lease.replica.model].refile(lease.replica)
        if lease.journal.home is lease:
            lease.journal.home = None
        else:
            lease.journal.donor = None

    def tell_manager(self, lease: Lease, message: object) -> None:
        self._effects.send(lease.replica.manager.address, message)

    def tell_worker(self, lease: Lease, message: object) -> None:
        self._effects.send(lease.replica.leader, message)

    def trace(self, lease: Lease, kind: WaypointKind, source: str = "") -> None:
        journal = lease.journal
        waypoint = Waypoint(kind, lease.replica.name, lease.count, len(journal.tokens), source)
        self._effects.report(LogLine(str(waypoint), logging.DEBUG, lease.replica.leader.name, journal.job.request_id))
        if journal.job.is_traced:
            self._effects.tell_job(journal, waypoint)
