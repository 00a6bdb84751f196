"""Places each request on replicas until it has ended.

Events only record what has happened. `advance` then takes a request's next step, from whatever state it is in: so a
first submission, preemption, a crash, a drain and the hand-off from prefill to decode are all one path.
"""

import math
from bisect import bisect_left, insort
from typing import Protocol

from ipc.leases import Feed, Withdraw
from launcher.control.effects import Effects
from launcher.control.journal import Journal, Lease, LeaseState
from launcher.control.routing.fleet import Fleet
from launcher.control.routing.leases import Leases
from launcher.control.state import State
from launcher.control.units import Replica
from launcher.protocol.jobs import Closed, Failure, Output


class Suspects(Protocol):
    """It outlasts this process, so that a job which crashes controllers can be named. See `Pulse.suspect`."""

    suspect: int


class Placement:
    def __init__(self, state: State, effects: Effects, suspects: Suspects) -> None:
        self._state, self._effects, self.suspects = state, effects, suspects
        self.fleet = Fleet()
        self.leases = Leases(state, effects, self.fleet)

    def conclude(self, journal: Journal, last: Output | Failure) -> None:
        if not (journal.ended or journal.deserted):
            self._effects.tell_job(journal, last)
        journal.ended = journal.releasing = True

    def advance_all(self) -> None:
        for journal in list(self._state.journals.values()):
            self.advance(journal)

    def advance(self, journal: Journal) -> None:
        self.suspects.suspect = journal.job_id
        self._advance(journal)
        self.suspects.suspect = 0

    def dispatch(self) -> None:
        """Give free slots to queued requests. Prefill replicas are homes only when no other replica is ready."""
        queue, max_load = self._state.queue, self._state.config.max_num_seqs - 1
        while queue and (roles := self.fleet.ready_roles):
            role = next((role for role in roles if role != "prefill"), "prefill")
            if self.fleet.least_load(role) > max_load:
                return
            journal = queue[0]
            self._set_queued(journal, False)
            self._open_home(journal, self.fleet.choose(role, journal.keys, max_load))

    def _advance(self, journal: Journal) -> None:
        for lease in journal.leases:
            if lease.state is LeaseState.RUNNING and (journal.releasing or not lease.replica.takes_requests):
                lease.state = LeaseState.LEAVING
                self.leases.tell_worker(lease, Withdraw(lease.id))
                if not journal.releasing:
                    self.leases.trace(lease, "asked to move")
        if journal.releasing:
            if any(lease.has_writer for lease in journal.leases):
                return
            for lease in journal.leases:
                self.leases.end(lease)
            journal.releasing = False
        if journal.ended:
            self._forget(journal)
        elif journal.id not in self._state.parked:
            home = self._settle_home(journal)
            if home and self._feed_home(journal, home):
                self._run(journal, home)

    def _forget(self, journal: Journal) -> None:
        state = self._state
        self._set_queued(journal, False)
        del state.journals[journal.id]
        state.parked.pop(journal.id, None)
        if (jobs := state.front_ends.get(journal.front_end, {})).get(journal.job_id) is journal:
            del jobs[journal.job_id]
            if journal.deserted and journal.job.pictures:
                self._effects.tell_job(journal, Closed())

    def _settle_home(self, journal: Journal) -> Lease | None:
        """See that the request has a home, or is queued for one. Returns it once it is filled."""
        home, donor = journal.home, journal.donor
        if home and home.state is LeaseState.SEALED:
            home, donor = journal.home, journal.donor = None, home
        # Going back to the donor's replica needs no copy and no room, so two full pools never wait for each other.
        way_back = donor.replica if donor and donor.replica.takes_requests else None
        if home and not home.blocks and (not home.replica.takes_requests or way_back not in (None, home.replica)):
            self.leases.end(home)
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
        if donor.state is LeaseState.FILLED and donor.replica.takes_requests:
            self.leases.place(donor, len(journal.tokens) + 1)
        if donor.state is LeaseState.FILLING and donor.replica.takes_requests:
            return False
        count = donor.count - donor.count % self._state.config.block_size if donor.has_writer else donor.count
        if count > max(home.count, donor.offered):
            home.state, donor.offered = LeaseState.FILLING, count
            self.leases.tell_manager(home, Feed(home.id, donor.as_source(count)))
            return False
        if not donor.has_writer:
            if donor.replica.role == "prefill" and home.replica.role != "prefill" and journal.has_output:
                self._state.tally("replica", home.replica.name)["hand_offs"] += 1
                self.leases.trace(home, "handed off", donor.replica.name)
            self.leases.end(donor)
        return not donor.has_writer

    def _run(self, journal: Journal, home: Lease) -> None:
        if not home.replica.takes_requests:
            home.state = LeaseState.SEALED
            self._settle_home(journal)
            return
        config, computer = self._state.config, home.replica
        long_enough = len(journal.tokens) - home.count >= config.min_remote_prefill_tokens
        has_helper = "prefill" in self.fleet.ready_roles and computer.role != "prefill"
        if has_helper and long_enough and not journal.has_output:
            computer = self.fleet.choose("prefill", journal.keys, math.inf)
        may_borrow, journal.may_borrow = journal.may_borrow, False
        blocks_held = (home.count + 1) // config.block_size  # The last token is always computed.
        if may_borrow and (lender := self.fleet.find_lender(computer, journal.keys, blocks_held)):
            journal.donor = self.leases.open(journal, lender, len(journal.tokens), None, lends=True)
        elif computer is not home.replica:
            source = home.as_source(home.count) if home.count else None
            journal.donor = self.leases.open(journal, computer, len(journal.tokens) + 1, source)
        else:
            self.leases.place(home, journal.max_len)

    def _set_queued(self, journal: Journal, queued: bool) -> None:
        queue = self._state.queue
        if queued and not journal.queued:
            insort(queue, journal, key=lambda each: each.id)
        elif journal.queued and not queued:
            del queue[bisect_left(queue, journal.id, key=lambda each: each.id)]
        journal.queued = queued

    def _open_home(self, journal: Journal, replica: Replica) -> None:
        source = journal.donor.as_source(journal.donor.count) if journal.donor else None
        journal.home = self.leases.open(journal, replica, journal.max_len, source)
