"""Places again the prompts that wait for a prefill replica, when the replicas change. They have no work to lose."""

import math

from launcher.control.journal import Journal, LeaseState
from launcher.control.state import State
from launcher.control.units import Replica


def requeue_from(leaver: Replica) -> None:
    """A waiting prompt whose home is on a leaving replica would keep its devices busy for as long as it waits."""
    for lease in leaver.leases.values():
        if lease is lease.journal.home and _awaits_prefill(lease.journal):
            lease.journal.releasing = True


def requeue_for_newcomer(state: State, newcomer: Replica) -> None:
    """A new prefill replica would be idle while the others have queues, so their last prompts are placed again."""
    peers = (each for each in state.replicas.values() if (each.role, each.model) == (newcomer.role, newcomer.model))
    ready = [each for each in peers if each.takes_requests]
    queues = [[lease.journal for lease in each.leases.values() if not lease.journal.releasing] for each in ready]
    share = math.ceil(sum(map(len, queues)) / len(queues))
    for queue in queues:
        for journal in queue[share:]:
            if _awaits_prefill(journal):
                journal.releasing = True


def _awaits_prefill(journal: Journal) -> bool:
    donor = journal.donor
    is_placed = donor is not None and donor.replica.role == "prefill" and donor.state is LeaseState.RUNNING
    return is_placed and not journal.has_progress
