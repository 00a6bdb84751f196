"""Writes what workers, cache managers and the supervisor report into the journals, and lets each request go on."""

import logging
from collections.abc import Collection

from ipc.leases import Ack, End, Filled, KeyChanges, Preempt, Progress, Report
from ipc.pictures import WantPixels
from ipc.sampling import Token
from launcher.control.effects import Effects
from launcher.control.journal import Lease, LeaseState
from launcher.control.routing.blame import strike
from launcher.control.routing.placement import Placement
from launcher.control.routing.requeue import requeue_for_newcomer, requeue_from
from launcher.control.state import State
from launcher.control.units import Manager, Replica
from launcher.protocol.jobs import Failure, Output


class Router:
    def __init__(self, state: State, effects: Effects, placement: Placement) -> None:
        self._state, self._effects, self._placement = state, effects, placement
        self._fleets, self._leases = placement.fleets, placement.leases

    # Workers

    def hear_report(self, replica: Replica, report: Report) -> None:
        counts = self._state.tally("replica", replica.name)
        if report.step_s:
            counts["steps"] += 1
            counts["step_s"] += report.step_s
        if report.drafted:
            counts["draft_tokens"] += report.drafted
            counts["kept_draft_tokens"] += report.drafts_kept
        for progress in report.progress:
            self._hear_progress(replica, progress)
        passed = self._pass_on(replica, report.plain)  # `_record` counts the tokens that take the slower path.
        counts["generated_tokens"] += passed
        if report.wants_ack:
            self._effects.send(replica.leader, Ack())

    def _pass_on(self, replica: Replica, plain: list[int]) -> int:
        """The fast path, for tokens that only lengthen their journal. Returns how many took it."""
        leases, block_size, passed = replica.leases, self._state.config.block_size, 0
        numbers = iter(plain)
        for lease_id, computed, token in zip(numbers, numbers, numbers, strict=True):
            if not (lease := leases.get(lease_id)):
                continue
            journal = lease.journal
            tokens, job = journal.tokens, journal.job
            is_next = lease.state is LeaseState.RUNNING and computed == len(tokens) and computed == lease.count + 1
            is_midway = 0 < computed - len(job.prompt) < job.max_tokens - 1 and token not in job.end_tokens
            if is_next and is_midway and not journal.strikes:
                tokens.append(token)
                lease.count, replica.has_computed = computed, True
                passed += 1
                self._effects.tell_token(journal, replica.name, computed, token)
                if computed % block_size == 0:
                    self._leases.publish(lease)
            else:
                self._hear_progress(replica, Progress(lease_id, computed, [], Token(token), False))
        return passed

    def _hear_progress(self, replica: Replica, progress: Progress) -> None:
        if (lease := replica.leases.get(progress.lease)) and lease.has_writer:
            self._record(lease, progress)
            self._placement.advance(lease.journal)

    def _record(self, lease: Lease, progress: Progress) -> None:
        """Write a worker's progress into the lease and the journal, and send any new token to the front end."""
        journal, replica, token = lease.journal, lease.replica, progress.token
        counts = self._state.tally("replica", replica.name)
        if progress.computed > lease.count:
            journal.has_progress, journal.convictions, replica.has_computed = True, 0, True
            decoded = 1 if token and journal.has_output else 0
            counts["computed_prompt_tokens"] += progress.computed - lease.count - decoded
        if progress.scores:
            journal.scores += progress.scores[len(journal.scores) - lease.count :]  # The others were computed again.
        lease.count = progress.computed
        lease.blocks += progress.new_blocks
        if progress.let_go:
            lease.state = LeaseState.SEALED
        if progress.bad_logits:
            journal.keep_blocks, replica.doubted = False, True
        if progress.bad_request:
            failure = Failure(400, f"This request cannot be answered: {progress.error}.", "no_token_allowed")
            self._placement.conclude(journal, failure)
        elif progress.error:
            failure = Failure(500, f"This request failed on {replica.name}: {progress.error}.")
            self._placement.conclude(journal, failure)
        elif token and progress.computed == len(journal.tokens):
            scores = () if journal.has_output else journal.scores
            journal.tokens.append(token.id)
            journal.strikes, journal.charges = 0, []
            counts["generated_tokens"] += 1
            output = Output(token, journal.finish_reason, journal.cached_tokens, replica.name, scores)
            if output.finish_reason or journal.deserted:
                self._placement.conclude(journal, output)
            elif not journal.ended:
                self._effects.tell_job(journal, output)
        is_decoding = journal.has_output and lease.count == len(journal.tokens) - 1 and not journal.ended
        self._leases.publish(lease, is_last=progress.let_go and journal.gives_way and is_decoding)

    def ask_for_pixels(self, replica: Replica, wanted: WantPixels) -> None:
        if (lease := replica.leases.get(wanted.lease)) and lease.state is LeaseState.RUNNING:
            self._effects.tell_job(lease.journal, wanted)

    # Cache managers

    def hear_manager(self, message: Filled | Preempt | KeyChanges) -> None:
        match message:
            case Filled() if lease := self._state.leases.get(message.lease):
                self._leases.fill(lease, message)
                self._placement.advance(lease.journal)
            case Preempt() if lease := self._state.leases.get(message.lease):
                self._placement.give_way(lease)
            case KeyChanges() if replica := self._state.replicas.get(message.replica):
                self._fleets[replica.model].note_keys(replica, message.gained, message.lost)

    # The supervisor

    def remove(self, replica: Replica) -> None:
        """Forget what the replica's pool held. The replica must take no requests, and have no leases."""
        self._fleets[replica.model].note_keys(replica, [], replica.keys)

    def set_ready(self, replica: Replica, ready: bool) -> None:
        """A replica that is not ready gets no request, and gives up those that it has."""
        self._fleets[replica.model].set_ready(replica, ready)
        if ready and replica.role == "prefill":
            requeue_for_newcomer(self._state, replica)
        elif not replica.wanted:
            requeue_from(replica)
        self._placement.advance_all()

    def seal(self, replica: Replica) -> None:
        """Every rank has been reaped, so nothing writes to the replica's leases. Seal them, and move their jobs on."""
        replica.has_computed = replica.writes_orphans = False
        for lease in self._interrupt(replica):
            lease.state = LeaseState.SEALED
        while replica.abandoned:
            self._effects.send(replica.manager.address, End(replica.abandoned.pop(), True))
        self._placement.advance_all()

    def abandon(self, replica: Replica) -> None:
        """A rank cannot be reaped. Its requests go on without their leases, which stay held until it is."""
        for lease in self._interrupt(replica):
            replica.abandoned.append(lease.id)
            lease.journal.releasing = True
            self._leases.forget(lease)
        self._placement.advance_all()

    def vacate(self, replica: Replica) -> None:
        """The requests that wait to move out of a stopped replica's pool start again from their tokens."""
        for lease in replica.leases.values():
            lease.journal.releasing = True
        self._placement.advance_all()

    def blame(self, replica: Replica) -> bool:
        """Strike the requests that a dead replica was running. Returns whether the death served to single one out."""
        singling_out, poison = strike(self._state, replica)
        for lease in replica.leases.values():
            if lease.has_writer and not (lease.journal.ended or lease.journal.deserted):
                self._effects.tell_job(lease.journal, lease.journal.notes)
        for journal in poison:
            text = f"request {journal.job.request_id} crashes every worker that runs it, and has been failed"
            self._effects.log(text, logging.WARNING)
            journal.keep_blocks = False
            failure = Failure(500, f"This request crashes every worker that runs it: {replica.failure}.")
            self._placement.conclude(journal, failure)
        return singling_out

    def lose(self, managers: Collection[Manager]) -> None:
        """These cache managers have died, and their leases with them."""
        for replica in self._state.replicas.values():
            if replica.manager in managers:
                self._fleets[replica.model].set_ready(replica, False)
                self._fleets[replica.model].note_keys(replica, [], replica.keys)
                self._interrupt(replica)
                replica.abandoned.clear()
                replica.orphans.clear()
                for lease in list(replica.leases.values()):
                    lease.journal.releasing = True
                    self._leases.forget(lease)
        self._placement.advance_all()

    def _interrupt(self, replica: Replica) -> list[Lease]:
        """Mark the jobs that a lost worker was running as interrupted, and return their leases."""
        running = [lease for lease in replica.leases.values() if lease.has_writer]
        going_on = [lease for lease in running if not lease.journal.ended]
        for lease in going_on:
            lease.journal.interrupted = True
            self._leases.trace(lease, "lost its worker")
        if going_on:
            text = f"resuming {len(going_on)} request(s) that {replica.name} was running"
            self._effects.note("resumed", replica.name, text)
        return running
