"""Hands the leases of an earlier controller to the jobs that they were opened for, and ends the rest.

A claimed lease becomes its job's donor, as after the crash of a worker. It counts up to the tokens that its journal
has, since the journal may have missed the last few that the worker computed.
"""

from collections import defaultdict
from typing import NamedTuple

from ipc.leases import End, HeldLease, Released
from launcher.control.effects import Effects
from launcher.control.journal import Journal, Lease, LeaseState
from launcher.control.routing.leases import Leases
from launcher.control.state import State
from launcher.control.units import Manager, Orphan, Phase, Replica

# A new controller waits this long for the cache managers' surveys, without which no job knows if it has an old lease.
MANAGERS_DEADLINE_S = 5.0
# And this long for the workers' surveys, or the first replica to answer would get every job that has no old lease.
WORKERS_DEADLINE_S = 0.5
CLAIMS_DEADLINE_S = 5.0  # for the front ends to submit their jobs again


class Found(NamedTuple):
    replica: Replica
    orphan: Orphan


class Orphans:
    def __init__(self, state: State, effects: Effects, leases: Leases) -> None:
        self._state, self._effects, self._leases = state, effects, leases

    def take_in(self, manager: Manager, held: list[HeldLease]) -> None:
        """Note the leases in a cache manager's answer to `Survey`. Those of replicas that have gone are ended."""
        for lease in held:
            replica = self._state.replicas.get(lease.replica)
            if replica and replica.manager is manager and lease.replica in manager.kept_pools:
                replica.orphans[lease.lease] = Orphan(lease)
            else:
                self._effects.send(manager.address, End(lease.lease, False))

    def note_release(self, replica: Replica, released: Released) -> None:
        replica.writes_orphans = False
        for lease, computed in zip(released.leases, released.computed, strict=True):
            if orphan := replica.orphans.get(lease):
                orphan.computed = computed

    def note_preemption(self, lease: int) -> None:
        for replica in self._state.replicas.values():
            if orphan := replica.orphans.get(lease):
                orphan.is_preempted = True

    def check_recovery(self) -> None:
        """End the recovery once the cache managers and workers have answered their surveys, or have had their time."""
        state = self._state
        if not (state.is_recovering and state.is_assembled):
            return
        waited_s = state.now - state.assembled_at
        if waited_s < MANAGERS_DEADLINE_S and any(each.owes_survey for each in state.managers.values()):
            return
        if waited_s < WORKERS_DEADLINE_S and any(each.writes_orphans for each in state.replicas.values()):
            return
        state.is_recovering = False

    def by_job(self) -> dict[int, list[Found]]:
        found = defaultdict(list)
        for replica in self._state.replicas.values():
            for orphan in replica.orphans.values():
                if not (orphan.is_preempted or orphan.held.is_filling):
                    found[orphan.held.job].append(Found(replica, orphan))
        return found

    def are_settled(self, own: list[Found]) -> bool:
        """Whether no more is to be learnt of these leases. A worker that cannot be killed is not waited for."""
        return all(not replica.writes_orphans or replica.phase is Phase.GIVEN_UP for replica, _ in own)

    def claim(self, journal: Journal, own: list[Found]) -> None:
        """Make the job's best old lease its donor, and end those that it cannot use."""
        if not own:
            return
        counts = {each: count for each in own if (count := self._usable_tokens(journal, each)) is not None}
        best = max(counts, key=lambda each: (counts[each], each.replica.role != "prefill"), default=None)
        homes = [each for each in counts if each.replica.role != "prefill"]
        # It needs an old lease on a replica that decodes. With only a prefill replica's, it would go on to decode
        # there.
        if best and counts[best] and homes:
            journal.note_earlier_progress()
            if best not in homes:
                self._take_over_as_home(journal, homes[0], counts[homes[0]])
            journal.donor = self._adopt(journal, best, counts[best])
        for replica, orphan in own:
            if orphan.held.lease in replica.orphans and not replica.writes_orphans:
                self._end(replica, orphan)

    def end_unclaimed(self) -> None:
        """End the old leases that were preempted, and the rest once no front end can claim them any more."""
        state = self._state
        if state.is_recovering or not any(replica.orphans for replica in state.replicas.values()):
            return
        all_have_come = not state.awaited or state.now > state.assembled_at + CLAIMS_DEADLINE_S
        parked = {journal.job_id for journal in state.parked.values()}
        for replica in state.replicas.values():
            for orphan in [] if replica.writes_orphans else list(replica.orphans.values()):
                if orphan.is_preempted or (all_have_come and orphan.held.job not in parked):
                    self._end(replica, orphan)

    def _usable_tokens(self, journal: Journal, found: Found) -> int | None:
        """None if the job cannot go on in this lease."""
        held = found.orphan.held
        room = min(len(journal.tokens) - 1, len(held.blocks) * self._state.config.block_size)
        count = min(max(held.count, found.orphan.computed), room)
        lacks_scores = journal.job.sampling.score_prompt and not journal.has_output
        is_its_own = held.root == journal.root and found.replica.model == journal.job.model
        if found.replica.writes_orphans or not is_its_own or held.findable > count or lacks_scores:
            return None
        return count

    def _adopt(self, journal: Journal, found: Found, count: int) -> Lease:
        held = found.replica.orphans.pop(found.orphan.held.lease).held
        lease = Lease(held.lease, journal, found.replica, 0, state=LeaseState.SEALED, blocks=held.blocks, count=count)
        return self._leases.add(lease)

    def _take_over_as_home(self, journal: Journal, found: Found, count: int) -> None:
        old = journal.donor = self._adopt(journal, found, count)
        journal.home = self._leases.open(journal, found.replica, journal.max_len, old.as_source(count))
        journal.home.blocks = old.blocks  # So it counts as admitted, which it will be without a wait.
        self._leases.end(old)

    def _end(self, replica: Replica, orphan: Orphan) -> None:
        del replica.orphans[orphan.held.lease]
        self._effects.send(replica.manager.address, End(orphan.held.lease, not orphan.held.private))
