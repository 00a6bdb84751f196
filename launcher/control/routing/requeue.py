"""Prompts that wait for their turn on a prefill replica lose nothing if they start again. Two changes call for that."""

import math

from launcher.control.journal import Journal, LeaseState
from launcher.control.state import State
from launcher.control.units import Replica


def requeue_from(leaver: Replica) -> None:
    """Their places on a replica that leaves would keep its devices for as long as the queue for prefill lasts."""
    for lease in leaver.leases.values():
        if lease is lease.journal.home and _awaits_prefill(lease.journal):
            lease.journal.releasing = True


def requeue_for_newcomer(state: State, newcomer: Replica) -> None:
    """A new prefill replica would be idle beside the others' queues. The last in each of those start again."""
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
