"""Keeps each request's journal, and places it on replicas until it has ended. It does no I/O and reads no clock.

Events only record what has happened. `_advance` then takes a request's next step, from whatever state it is in: so
a first submission, preemption, a crash, a drain and the hand-off from prefill to decode are all one path.
"""

import itertools
import logging
from bisect import insort
from collections.abc import Callable
from typing import Protocol

from cache_manager.keys import digest
from ipc.leases import Advance, End, Feed, Filled, KeyChanges, Open, Place, Preempt, Progress, Report, Source, Withdraw
from launcher.config import Config
from launcher.names import manager_name, worker_name
from launcher.routing.choice import choose_replica
from launcher.routing.journal import Journal, Lease, LeaseState, ReplicaView
from launcher.service import Failure, Job, Output

log = logging.getLogger(__name__)
STRIKES_TO_SUSPECT = 2
CONVICTIONS_TO_FAIL = 2


class Outbox(Protocol):
    def send(self, name: str, message: object) -> None: ...


class Router:
    def __init__(self, config: Config, outbox: Outbox) -> None:
        self._config, self._outbox = config, outbox
        self.model_identity = b""  # set before the first request
        self.replicas: dict[str, ReplicaView] = {}
        self.journals: dict[int, Journal] = {}
        self._leases: dict[int, Lease] = {}
        self._queue: list[Journal] = []  # those with no home, oldest first
        self._ids = itertools.count(1)
        self._last_ready_at = 0.0

    # Clients

    def submit(self, job: Job, deliver: Callable[[Output | Failure], None]) -> int:
        job_id = next(self._ids)
        # Without prefix caching, a request finds only its own blocks, and leaves none behind.
        caching = self._config.enable_prefix_caching is not False
        root = digest(self.model_identity, job.cache_salt.encode(), *([] if caching else [b"%d" % job_id]))
        self.journals[job_id] = journal = Journal(job_id, job, deliver, root, list(job.prompt), keep_blocks=caching)
        self._advance(journal)
        self._dispatch()
        return job_id

    def cancel(self, job_id: int) -> None:
        if journal := self.journals.get(job_id):
            journal.ended = journal.releasing = True
            self._advance(journal)
            self._dispatch()

    def fail_all(self, failure: Failure) -> None:
        for journal in self.journals.values():
            self._conclude(journal, failure)
        self._advance_all()

    def tick(self, now: float) -> None:
        if any(replica.ready for replica in self.replicas.values()):
            self._last_ready_at = now
        elif now - self._last_ready_at > self._config.startup_timeout:
            self.fail_all(Failure(503, f"No replica has been ready for {self._config.startup_timeout:g} s."))

    # Children

    def handle(self, message: Report | Filled | Preempt | KeyChanges) -> None:
        match message:
            case Report():
                for progress in message.progress:
                    if (lease := self._leases.get(progress.lease)) and lease.has_writer:
                        self._record(lease, progress)
                        self._advance(lease.journal)
            case Filled() if lease := self._leases.get(message.lease):
                lease.state, lease.blocks, lease.count = LeaseState.FILLED, list(message.blocks), message.count
                if not lease.journal.releasing:  # Otherwise its source may have been reused under the copy.
                    self._publish(lease)
                self._advance(lease.journal)
            case Preempt() if lease := self._leases.get(message.lease):
                lease.journal.releasing = True
                self._advance(lease.journal)
            case KeyChanges() if replica := self.replicas.get(message.replica):
                replica.keys.difference_update(message.lost)
                replica.keys.update(message.gained)
        self._dispatch()

    def _record(self, lease: Lease, progress: Progress) -> None:
        journal, replica, token = lease.journal, lease.replica, progress.token
        if progress.computed > lease.count:
            journal.has_progress, journal.convictions = True, 0
            replica.computed_prompt_tokens += progress.computed - lease.count - bool(token and journal.has_output)
        lease.count = progress.computed
        lease.blocks += progress.new_blocks
        if progress.let_go:
            lease.state = LeaseState.SEALED
        if progress.error:
            journal.keep_blocks = False
            self._conclude(journal, Failure(500, f"This request failed on {replica.name}: {progress.error}."))
        elif token and progress.computed == len(journal.tokens):
            journal.tokens.append(token.id)
            journal.strikes, journal.refunds = 0, []
            replica.generated_tokens += 1
            if token.id in journal.job.end_tokens:
                self._conclude(journal, Output(token, "stop", journal.cached_tokens))
            elif len(journal.tokens) == journal.max_len:
                self._conclude(journal, Output(token, "length", journal.cached_tokens))
            elif not journal.ended:
                journal.deliver(Output(token, None, journal.cached_tokens))
        self._publish(lease)

    def _conclude(self, journal: Journal, last: Output | Failure) -> None:
        if not journal.ended:
            journal.deliver(last)
        journal.ended = journal.releasing = True

    # The supervisor

    def set_ready(self, name: str, ready: bool) -> None:
        """A replica that is not ready gets no request, and gives up those that it has."""
        self.replicas[name].ready = ready
        self._advance_all()

    def seal(self, name: str) -> None:
        """Every rank of the replica has been reaped."""
        replica = self.replicas[name]
        for lease in replica.leases.values():
            if lease.has_writer:
                lease.state = LeaseState.SEALED
        while replica.abandoned:
            self._outbox.send(manager_name(replica.role), End(replica.abandoned.pop(), True))
        self._advance_all()

    def abandon(self, name: str) -> None:
        """A rank cannot be reaped. Its requests go on without their leases, which stay held until it is."""
        replica = self.replicas[name]
        for lease in [lease for lease in replica.leases.values() if lease.has_writer]:
            replica.abandoned.append(lease.id)
            lease.journal.releasing = True
            self._forget(lease)
        self._advance_all()

    def blame(self, name: str, suspect: int, cause: str, refund: Callable[[], None]) -> bool:
        """Strike the requests that a dead replica was running. Returns whether the death served to single one out."""
        running = [lease for lease in self.replicas[name].leases.values() if lease.has_writer]
        singling_out = any(0 < lease.journal.strikes < STRIKES_TO_SUSPECT or lease.id == suspect for lease in running)
        for lease in running:
            journal = lease.journal
            journal.strikes += 1
            journal.refunds.append(refund)
            journal.convictions += lease.id == suspect
            if journal.convictions >= CONVICTIONS_TO_FAIL:
                log.warning("request %d crashes every worker that runs it, and has been failed", journal.id)
                journal.keep_blocks = False
                self._conclude(journal, Failure(500, f"This request crashes every worker that runs it: {cause}."))
                for undo in journal.refunds:
                    undo()
        return singling_out

    def lose(self, role: str) -> None:
        """The role's cache manager has died, and its leases with it."""
        for replica in self.replicas.values():
            if replica.role == role:
                replica.ready = False
                replica.keys.clear()
                replica.abandoned.clear()
                for lease in list(replica.leases.values()):
                    lease.journal.releasing = True
                    self._forget(lease)
        self._advance_all()

    # Placing

    def _advance_all(self) -> None:
        for journal in list(self.journals.values()):
            self._advance(journal)
        self._dispatch()

    def _advance(self, journal: Journal) -> None:
        for lease in journal.leases:
            if lease.state is LeaseState.RUNNING and (journal.releasing or not lease.replica.ready):
                lease.state = LeaseState.LEAVING
                self._outbox.send(worker_name(lease.replica.name, 0), Withdraw(lease.id))
        if journal.releasing:
            if any(lease.has_writer for lease in journal.leases):
                return
            for lease in journal.leases:
                self._end(lease)
            journal.releasing = False
        if journal.ended:
            self._set_queued(journal, False)
            del self.journals[journal.id]
        elif (home := self._settle_home(journal)) and self._feed_home(journal, home):
            self._run(journal, home)

    def _settle_home(self, journal: Journal) -> Lease | None:
        """See that the request has a home, or is queued for one. Returns it once it is filled."""
        home, donor = journal.home, journal.donor
        if home and home.state is LeaseState.SEALED:
            home, donor = journal.home, journal.donor = None, home
        # Going back to the donor's replica needs no copy and no room, so two full pools never wait for each other.
        way_back = donor.replica if donor and donor.replica.ready else None
        if home and not home.blocks and (not home.replica.ready or way_back not in (None, home.replica)):
            self._end(home)
            home = None
        if not home:
            self._set_queued(journal, way_back is None)
            if way_back:
                self._open_home(journal, way_back)
        return home if home and home.state is LeaseState.FILLED else None

    def _feed_home(self, journal: Journal, home: Lease) -> bool:
        """Bring the donor's KV home, each full block as soon as it is computed. Returns whether that is over."""
        if not (donor := journal.donor):
            return True
        if donor.state is LeaseState.FILLED and donor.replica.ready:
            self._place(donor, len(journal.tokens) + 1)
        if donor.state is LeaseState.FILLING and donor.replica.ready:
            return False
        count = donor.count - donor.count % self._config.block_size if donor.has_writer else donor.count
        if count > max(home.count, donor.offered):
            home.state, donor.offered = LeaseState.FILLING, count
            self._tell_manager(home, Feed(home.id, donor.as_source(count)))
            return False
        if not donor.has_writer:
            self._end(donor)
        return not donor.has_writer

    def _run(self, journal: Journal, home: Lease) -> None:
        if not home.replica.ready:
            home.state = LeaseState.SEALED
            self._settle_home(journal)
            return
        helpers = [replica for replica in self.replicas.values() if replica.ready and replica.role == "prefill"]
        long_enough = len(journal.tokens) - home.count >= self._config.min_remote_prefill_tokens
        if helpers and home.replica not in helpers and long_enough and not journal.has_output:
            helper = choose_replica(helpers, journal, self._config.block_size)
            source = home.as_source(home.count) if home.count else None
            journal.donor = self._open(journal, helper, len(journal.tokens) + 1, source)
        else:
            self._place(home, journal.max_len)

    def _dispatch(self) -> None:
        """Give free slots to queued requests. Prefill replicas are homes only when no other replica is ready."""
        while self._queue:
            ready = [replica for replica in self.replicas.values() if replica.ready]
            homes = [replica for replica in ready if replica.role != "prefill"] or ready
            if not (free := [replica for replica in homes if len(replica.leases) < self._config.max_num_seqs]):
                return
            journal = self._queue[0]
            self._set_queued(journal, False)
            self._open_home(journal, choose_replica(free, journal, self._config.block_size))

    def _set_queued(self, journal: Journal, queued: bool) -> None:
        if queued and not journal.queued:
            insort(self._queue, journal, key=lambda each: each.id)
        elif journal.queued and not queued:
            self._queue.remove(journal)
        journal.queued = queued

    # Leases

    def _open_home(self, journal: Journal, replica: ReplicaView) -> None:
        source = journal.donor.as_source(journal.donor.count) if journal.donor else None
        journal.home = self._open(journal, replica, journal.max_len, source)

    def _open(self, journal: Journal, replica: ReplicaView, max_len: int, source: Source | None) -> Lease:
        lease = Lease(next(self._ids), journal, replica, len(journal.tokens))
        self._leases[lease.id] = replica.leases[lease.id] = lease
        replica.last_lease = lease.id
        tokens, salted = list(journal.tokens), bool(journal.job.cache_salt)
        self._tell_manager(
            lease, Open(lease.id, replica.name, journal.id, journal.root, salted, tokens, max_len, source)
        )
        return lease

    def _place(self, lease: Lease, max_len: int) -> None:
        journal, job = lease.journal, lease.journal.job
        lease.state = LeaseState.RUNNING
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
        )
        self._outbox.send(worker_name(lease.replica.name, 0), place)

    def _publish(self, lease: Lease) -> None:
        if (full_blocks := lease.count // self._config.block_size) > lease.blocks_published:
            tokens = lease.journal.tokens
            self._tell_manager(lease, Advance(lease.id, lease.count, tokens[lease.tokens_told :]))
            lease.blocks_published, lease.tokens_told = full_blocks, len(tokens)

    def _end(self, lease: Lease) -> None:
        self._tell_manager(lease, End(lease.id, lease.journal.keep_blocks or not lease.journal.ended))
        self._forget(lease)

    def _forget(self, lease: Lease) -> None:
        del self._leases[lease.id], lease.replica.leases[lease.id]
        if lease.journal.home is lease:
            lease.journal.home = None
        else:
            lease.journal.donor = None

    def _tell_manager(self, lease: Lease, message: object) -> None:
        self._outbox.send(manager_name(lease.replica.role), message)
