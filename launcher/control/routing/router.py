"""Keeps each request's journal, and places it on replicas until it has ended. It does no I/O and reads no clock.

Events only record what has happened. `_advance` then takes a request's next step, from whatever state it is in: so
a first submission, preemption, a crash, a drain and the hand-off from prefill to decode are all one path.
"""

import itertools
import logging
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Collection

from cache_manager.keys import chain, digest
from ipc.leases import End, Feed, Filled, KeyChanges, Preempt, Progress, Report, Withdraw
from ipc.pictures import Pixels, WantPixels
from launcher.control.routing.blame import strike
from launcher.control.routing.fleet import Fleet
from launcher.control.routing.journal import Journal, Lease, LeaseState, ReplicaView, Totals
from launcher.control.routing.leases import Leases, Outbox, trace
from launcher.planning.plan import ReplicaPlan
from launcher.protocol.events import note
from launcher.protocol.jobs import Failure, Job, Output
from launcher.protocol.names import manager_name
from launcher.settings.config import Config

log = logging.getLogger(__name__)


class Router:
    def __init__(self, config: Config, outbox: Outbox) -> None:
        self.config, self._outbox = config, outbox
        self.model_identity = b""  # set before the first request
        self.replicas: dict[str, ReplicaView] = {}
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)  # It outlasts the replicas.
        self._fleet = Fleet()
        self.journals: dict[int, Journal] = {}
        self._leases = Leases(config.block_size, outbox, self._fleet)
        self.hits = self._leases.hits
        self._queue: list[Journal] = []  # those with no home, oldest first
        self._ids = itertools.count(1)
        self._last_submitted = 0
        self._last_ready_at = 0.0

    # Clients

    def submit(self, job: Job, deliver: Callable[[Output | Failure], None]) -> int:
        job_id = next(self._ids)
        private = self.config.enable_prefix_caching is False or job.sampling.score_prompt  # A hit has no scores.
        root = digest(self.model_identity, job.cache_salt.encode(), *([b"%d" % job_id] if private else []))
        keys = self._prompt_keys(job, root) if len(self.replicas) > 1 and not private else []
        journal = Journal(job_id, job, deliver, root, list(job.prompt), keys, private=private, keep_blocks=not private)
        self.journals[job_id], self._last_submitted = journal, job_id
        self._advance(journal)
        self._dispatch()
        return job_id

    def _prompt_keys(self, job: Job, root: bytes) -> list[bytes]:
        """The choices of one prompt come one after another, and share its list."""
        last = self.journals.get(self._last_submitted)
        if last and last.job.prompt is job.prompt and last.job.pictures is job.pictures and last.root == root:
            return last.keys
        return list(chain(root, job.prompt, self.config.block_size, job.pictures))

    def cancel(self, job_id: int) -> None:
        if journal := self.journals.get(job_id):
            journal.deserted, journal.deliver = True, lambda _: None
            if not journal.may_be_poison:
                journal.ended = journal.releasing = True
            self._advance(journal)
            self._dispatch()

    def fail_all(self, failure: Failure) -> None:
        for journal in self.journals.values():
            self._conclude(journal, failure)
        self._advance_all()

    def tick(self, now: float) -> None:
        if self._fleet.ready_roles:
            self._last_ready_at = now
        elif now - self._last_ready_at > self.config.startup_timeout:
            self.fail_all(Failure(503, f"No replica has been ready for {self.config.startup_timeout:g} s."))

    # Children

    def handle(self, sender: str, message: Report | WantPixels | Filled | Preempt | KeyChanges) -> None:
        """`sender` names a replica or a cache manager."""
        match message:
            case Report():
                self.totals[sender].count_step(message)
                for progress in message.all_progress():
                    if (lease := self._leases.by_id.get(progress.lease)) and lease.has_writer:
                        self._record(lease, progress)
                        self._advance(lease.journal)
            case WantPixels() if (lease := self._leases.by_id.get(message.lease)) and lease.state is LeaseState.RUNNING:
                self._leases.tell_worker(
                    lease, Pixels(lease.id, message.picture, lease.journal.job.pixels[message.picture])
                )
            case Filled() if lease := self._leases.by_id.get(message.lease):
                self._leases.fill(lease, message)
                self._advance(lease.journal)
            case Preempt() if lease := self._leases.by_id.get(message.lease):
                lease.journal.releasing = True
                lease.replica.totals.preemptions += 1
                trace(lease, "preempted")
                self._advance(lease.journal)
            case KeyChanges() if replica := self.replicas.get(message.replica):
                self._fleet.note_keys(replica, message.gained, message.lost)
        self._dispatch()

    def _record(self, lease: Lease, progress: Progress) -> None:
        journal, replica, token = lease.journal, lease.replica, progress.token
        if progress.computed > lease.count:
            journal.has_progress, journal.convictions, replica.has_computed = True, 0, True
            decoded = bool(token and journal.has_output)
            replica.totals.computed_prompt_tokens += progress.computed - lease.count - decoded
        if progress.scores:
            journal.scores += progress.scores[len(journal.scores) - lease.count :]  # The others were computed again.
        lease.count = progress.computed
        lease.blocks += progress.new_blocks
        if progress.let_go:
            lease.state = LeaseState.SEALED
        if progress.bad_logits:
            journal.keep_blocks, replica.doubted = False, True
        if progress.error:
            self._conclude(journal, Failure(500, f"This request failed on {replica.name}: {progress.error}."))
        elif token and progress.computed == len(journal.tokens):
            scores = () if journal.has_output else journal.scores
            journal.tokens.append(token.id)
            journal.strikes, journal.refunds = 0, []
            replica.totals.generated_tokens += 1
            output = Output(token, journal.finish_reason, journal.cached_tokens, replica.name, scores)
            if output.finish_reason or journal.deserted:
                self._conclude(journal, output)
            elif not journal.ended:
                journal.deliver(output)
        self._leases.publish(lease)

    def _conclude(self, journal: Journal, last: Output | Failure) -> None:
        if not journal.ended:
            journal.deliver(last)
        journal.ended = journal.releasing = True

    # The supervisor

    def add(self, plan: ReplicaPlan) -> None:
        manager = manager_name(plan.role, plan.node)
        self.replicas[plan.name] = ReplicaView(plan.name, plan.role, plan.node, manager, self.totals[plan.name])

    def remove(self, name: str) -> None:
        """It is not ready, and has no leases."""
        replica = self.replicas.pop(name)
        self._fleet.note_keys(replica, [], replica.keys)

    def set_ready(self, name: str, ready: bool) -> None:
        """A replica that is not ready gets no request, and gives up those that it has."""
        self._fleet.set_ready(self.replicas[name], ready)
        self._advance_all()

    def seal(self, name: str) -> None:
        """Every rank of the replica has been reaped."""
        replica = self.replicas[name]
        replica.has_computed = False
        for lease in self._interrupt(replica):
            lease.state = LeaseState.SEALED
        while replica.abandoned:
            self._outbox.send(replica.manager, End(replica.abandoned.pop(), True))
        self._advance_all()

    def abandon(self, name: str) -> None:
        """A rank cannot be reaped. Its requests go on without their leases, which stay held until it is."""
        replica = self.replicas[name]
        for lease in self._interrupt(replica):
            replica.abandoned.append(lease.id)
            lease.journal.releasing = True
            self._leases.forget(lease)
        self._advance_all()

    def vacate(self, name: str) -> None:
        """The requests that wait to move out of a stopped replica's pool start again from their tokens."""
        for lease in self.replicas[name].leases.values():
            lease.journal.releasing = True
        self._advance_all()

    def blame(self, name: str, suspect: int, cause: str, refund: Callable[[], None]) -> bool:
        """Strike the requests that a dead replica was running. Returns whether the death served to single one out."""
        singling_out, poison = strike(self.replicas[name], suspect, refund)
        for journal in poison:
            log.warning("request %d crashes every worker that runs it, and has been failed", journal.id)
            journal.keep_blocks = False
            self._conclude(journal, Failure(500, f"This request crashes every worker that runs it: {cause}."))
        return singling_out

    def lose(self, managers: Collection[str]) -> None:
        """These cache managers have died, and their leases with them."""
        for replica in self.replicas.values():
            if replica.manager in managers:
                self._fleet.set_ready(replica, False)
                self._fleet.note_keys(replica, [], replica.keys)
                self._interrupt(replica)
                replica.abandoned.clear()
                for lease in list(replica.leases.values()):
                    lease.journal.releasing = True
                    self._leases.forget(lease)
        self._advance_all()

    def _interrupt(self, replica: ReplicaView) -> list[Lease]:
        """The leases that a lost worker was running."""
        running = [lease for lease in replica.leases.values() if lease.has_writer]
        going_on = [lease for lease in running if not lease.journal.ended]
        for lease in going_on:
            lease.journal.interrupted = True
            trace(lease, "lost its worker")
        if going_on:
            note("resumed", replica.name, f"resumed {len(going_on)} request(s) that {replica.name} was running")
        return running

    # Placing

    def _advance_all(self) -> None:
        for journal in list(self.journals.values()):
            self._advance(journal)
        self._dispatch()

    def _advance(self, journal: Journal) -> None:
        for lease in journal.leases:
            if lease.state is LeaseState.RUNNING and (journal.releasing or not lease.replica.ready):
                lease.state = LeaseState.LEAVING
                self._leases.tell_worker(lease, Withdraw(lease.id))
        if journal.releasing:
            if any(lease.has_writer for lease in journal.leases):
                return
            for lease in journal.leases:
                self._leases.end(lease)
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
            self._leases.end(home)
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
            self._leases.place(donor, len(journal.tokens) + 1)
        if donor.state is LeaseState.FILLING and donor.replica.ready:
            return False
        count = donor.count - donor.count % self.config.block_size if donor.has_writer else donor.count
        if count > max(home.count, donor.offered):
            home.state, donor.offered = LeaseState.FILLING, count
            self._leases.tell_manager(home, Feed(home.id, donor.as_source(count)))
            return False
        if not donor.has_writer:
            if donor.replica.role == "prefill" != home.replica.role and journal.has_output:
                home.replica.totals.hand_offs += 1
                trace(home, f"handed off from {donor.replica.name}")
            self._leases.end(donor)
        return not donor.has_writer

    def _run(self, journal: Journal, home: Lease) -> None:
        if not home.replica.ready:
            home.state = LeaseState.SEALED
            self._settle_home(journal)
            return
        computer = home.replica
        long_enough = len(journal.tokens) - home.count >= self.config.min_remote_prefill_tokens
        has_helper = "prefill" in self._fleet.ready_roles and computer.role != "prefill"
        if has_helper and long_enough and not journal.has_output:
            computer = self._fleet.choose("prefill", journal.keys, math.inf)
        may_borrow, journal.may_borrow = journal.may_borrow, False
        blocks_held = (home.count + 1) // self.config.block_size  # The last token is always computed.
        if may_borrow and (lender := self._fleet.find_lender(computer, journal.keys, blocks_held)):
            journal.donor = self._leases.open(journal, lender, len(journal.tokens), None, lends=True)
        elif computer is not home.replica:
            source = home.as_source(home.count) if home.count else None
            journal.donor = self._leases.open(journal, computer, len(journal.tokens) + 1, source)
        else:
            self._leases.place(home, journal.max_len)

    def _dispatch(self) -> None:
        """Give free slots to queued requests. Prefill replicas are homes only when no other replica is ready."""
        while self._queue and (roles := self._fleet.ready_roles):
            role, max_load = min(roles, key=lambda role: role == "prefill"), self.config.max_num_seqs - 1
            if self._fleet.least_load(role) > max_load:
                return
            journal = self._queue[0]
            self._set_queued(journal, False)
            self._open_home(journal, self._fleet.choose(role, journal.keys, max_load))

    def _set_queued(self, journal: Journal, queued: bool) -> None:
        if queued and not journal.queued:
            insort(self._queue, journal, key=lambda each: each.id)
        elif journal.queued and not queued:
            del self._queue[bisect_left(self._queue, journal.id, key=lambda each: each.id)]
        journal.queued = queued

    def _open_home(self, journal: Journal, replica: ReplicaView) -> None:
        source = journal.donor.as_source(journal.donor.count) if journal.donor else None
        journal.home = self._leases.open(journal, replica, journal.max_len, source)
