"""Places each request on replicas until it has ended.

Events only record what has happened. `advance` then takes a request's next step, from whatever state it is in: so a
first submission, giving way, a crash, a drain and the hand-off from prefill to decode are all one path.
"""

import math
from collections import defaultdict
from typing import Protocol

from cache_manager.keys import chain
from ipc.leases import Feed, Withdraw
from launcher.control.effects import Effects
from launcher.control.journal import Journal, Lease, LeaseState
from launcher.control.routing.fairness import Fairness
from launcher.control.routing.fleet import Fleet
from launcher.control.routing.leases import Leases
from launcher.control.state import State
from launcher.control.units import Phase, Replica
from launcher.protocol.jobs import Closed, Failure, Output


class Suspects(Protocol):
    """Shared memory that outlasts this process, and names the job that it was handling. See `Pulse.suspect`."""

    suspect: int


class Placement:
    def __init__(self, state: State, effects: Effects, suspects: Suspects) -> None:
        self._state, self._effects, self.suspects = state, effects, suspects
        self.fleets: defaultdict[int, Fleet] = defaultdict(Fleet)  # by model
        self.fairness = Fairness(state)
        self.leases = Leases(state, effects, self.fleets, self.fairness)

    def conclude(self, journal: Journal, last: Output | Failure) -> None:
        """Send the job's last event, and mark it as ended. The next `advance` ends its leases."""
        if not (journal.ended or journal.deserted):
            self._effects.tell_job(journal, last)
        journal.ended = journal.releasing = True

    def advance_all(self) -> None:
        for journal in list(self._state.journals.values()):
            self.advance(journal)

    def advance(self, journal: Journal) -> None:
        """Take the job's next step. Call it after anything has happened to the job or to its leases."""
        self.suspects.suspect = journal.job_id
        self._advance(journal)
        self.suspects.suspect = 0

    def dispatch(self) -> None:
        """Give free slots to queued requests."""
        state = self._state
        while state.queue and self._has_room(state.serving):
            self._seat(self.fairness.next_job())
        while state.finishing and self._has_room((journal := next(iter(state.finishing))).job.model):
            self._seat(journal)

    def share_out(self) -> None:
        """Fill the free slots, then take slots from the jobs that owe them.

        A worker is told to let go of the giver before it is given the taker.
        """
        self.dispatch()
        while exchange := self.fairness.find_exchange(self._can_give_way):
            home = exchange.giver.home
            assert home
            self.give_way(home)
            self._open_home(exchange.taker, home.replica)
            self.dispatch()

    def give_way(self, lease: Lease) -> None:
        """Its job is queued again, and will find the KV that it has if that is still cached by then."""
        journal = lease.journal
        if lease.blocks and not journal.releasing:
            self._state.tally("replica", lease.replica.name)["preemptions"] += 1
            self._state.tally("tenant", journal.request.share.name)["preemptions"] += 1
            self.leases.trace(lease, "preempted")
        self._note_blocks(journal)  # And again once its workers have let go, unless a fault takes its leases first.
        journal.releasing = journal.gives_way = True
        self.fairness.file(journal)
        self.advance(journal)

    def _can_give_way(self, journal: Journal) -> bool:
        if not (home := journal.home) or journal.releasing or not home.replica.takes_requests:
            return False
        is_stand_in = home.replica.role == "prefill" and self._home_role(journal.job.model) != "prefill"
        return not (is_stand_in or (journal.blocks_owed and home.blocks))

    def _has_room(self, model: int) -> bool:
        role = self._home_role(model)
        return role is not None and self.fleets[model].least_load(role) < self._state.models[model].config.max_num_seqs

    def _seat(self, journal: Journal) -> None:
        model, role = journal.job.model, self._home_role(journal.job.model)
        assert role
        max_load = self._state.models[model].config.max_num_seqs - 1
        self._open_home(journal, self.fleets[model].choose(role, journal.keys, max_load))

    def _file(self, journal: Journal, *, has_home: bool) -> None:
        """Queue the job, or record that it has a slot. The jobs of an outgoing model wait in `finishing` instead."""
        is_current = journal.job.model == self._state.serving
        self.fairness.file(journal, queued=is_current and not has_home, seated=is_current and has_home)
        if is_current or has_home:
            self._state.finishing.pop(journal, None)
        else:
            self._state.finishing[journal] = None

    def _home_role(self, model: int) -> str | None:
        """Prefill replicas are homes only when no other replica is ready."""
        ready = self.fleets[model].ready_roles
        return next((role for role in ("mixed", "decode", "prefill") if role in ready), None)

    def _note_blocks(self, journal: Journal) -> None:
        """For a job that gives way: note the blocks that it is owed, and the keys that route it back to its KV."""
        size, counts = self._state.config.block_size, [lease.count for lease in journal.leases if lease.blocks]
        if counts and not journal.ended:
            journal.blocks_owed = max(journal.blocks_owed, max(counts) // size + 1)
            if len(self._state.replicas) > 1:
                parent = journal.keys[-1] if journal.keys else journal.root
                known = len(journal.keys)
                journal.keys = [*journal.keys, *chain(parent, journal.tokens, size, journal.job.pictures, known)]
                journal.may_borrow = True

    def _advance(self, journal: Journal) -> None:
        for lease in journal.leases:
            if lease.state is LeaseState.RUNNING and (journal.releasing or not lease.replica.takes_requests):
                lease.state = LeaseState.LEAVING
                self.leases.tell_worker(lease, Withdraw(lease.id))
                if lease.replica.phase is Phase.DRAINING and not journal.releasing:
                    self.leases.trace(lease, "asked to move")
        if journal.releasing:
            if any(lease.has_writer for lease in journal.leases):
                return
            if journal.gives_way:
                self._note_blocks(journal)
            for lease in journal.leases:
                self.leases.end(lease)
            journal.releasing = journal.gives_way = False
        if journal.ended:
            self._forget(journal)
        elif journal.id not in self._state.parked:
            home = self._settle_home(journal)
            if home and self._feed_home(journal, home):
                self._run(journal, home)

    def _forget(self, journal: Journal) -> None:
        state = self._state
        self.fairness.remove(journal)
        del state.journals[journal.id]
        state.parked.pop(journal.id, None)
        state.finishing.pop(journal, None)
        if (jobs := state.front_ends.get(journal.front_end, {})).get(journal.job_id) is journal:
            del jobs[journal.job_id]
            if journal.deserted and journal.job.pictures:
                self._effects.tell_job(journal, Closed())

    def _settle_home(self, journal: Journal) -> Lease | None:
        """See that the request has a home, or is queued for one. Returns it once it is filled."""
        home, donor = journal.home, journal.donor
        if home and home.state is LeaseState.SEALED:
            # No worker will write to this home again, so it becomes the donor from which a new home is filled.
            home, donor = None, home
            journal.home, journal.donor = home, donor
        # Going back to the donor's replica needs no copy and no room, so two full pools never wait for each other.
        way_back = donor.replica if donor and donor.replica.takes_requests else None
        if home and not home.blocks:  # It has not been admitted, so nothing is lost if it moves.
            can_go_back = way_back is not None and way_back is not home.replica
            if can_go_back or not home.replica.takes_requests:
                self.leases.end(home)
                home = None
        if not home and way_back:
            self._open_home(journal, way_back)
        else:
            self._file(journal, has_home=bool(home))
        return home if home and home.state is LeaseState.FILLED else None

    def _feed_home(self, journal: Journal, home: Lease) -> bool:
        """Copy the donor's KV to the home, each full block as soon as it is computed. Returns whether that is done."""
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
        """With its home filled, a job borrows a prefix from another host, goes to a prefill replica, or is placed."""
        if not home.replica.takes_requests:
            home.state = LeaseState.SEALED
            self._settle_home(journal)
            return
        computer = home.replica
        config, fleet = self._state.models[computer.model].config, self.fleets[computer.model]
        long_enough = len(journal.tokens) - home.count >= config.min_remote_prefill_tokens
        has_helper = "prefill" in fleet.ready_roles and computer.role != "prefill"
        if has_helper and long_enough and not journal.has_output:
            computer = fleet.choose("prefill", journal.keys, math.inf)
        may_borrow, journal.may_borrow = journal.may_borrow, False
        blocks_held = (home.count + 1) // config.block_size  # The last token is always computed.
        if may_borrow and (lender := fleet.find_lender(computer, journal.keys, blocks_held)):
            journal.donor = self.leases.open(journal, lender, len(journal.tokens), None, lends=True)
        elif computer is not home.replica:
            source = home.as_source(home.count) if home.count else None
            journal.donor = self.leases.open(journal, computer, len(journal.tokens) + 1, source)
        else:
            self.leases.place(home, journal.max_len)

    def _open_home(self, journal: Journal, replica: Replica) -> None:
        self._file(journal, has_home=True)
        source = journal.donor.as_source(journal.donor.count) if journal.donor else None
        journal.home = self.leases.open(journal, replica, journal.max_len, source)
