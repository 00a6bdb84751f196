"""Finds the request that kills workers. Each death strikes all that were running, until a suspect dies alone."""

from collections.abc import Callable

from launcher.control.routing.journal import STRIKES_TO_SUSPECT, Journal, ReplicaView

CONVICTIONS_TO_FAIL = 2


def strike(replica: ReplicaView, suspect: int, refund: Callable[[], None]) -> tuple[bool, list[Journal]]:
    """Returns whether the death served to single a request out, and the requests that it has shown to be poison."""
    running = [lease for lease in replica.leases.values() if lease.has_writer]
    singling_out = any(0 < lease.journal.strikes < STRIKES_TO_SUSPECT or lease.id == suspect for lease in running)
    # The fault may as well be the replica's, and a death that is put down to a request spends no budget.
    replica.doubted |= bool(running) and (singling_out or not replica.has_computed)
    for lease in running:
        journal = lease.journal
        journal.strikes += 1
        journal.refunds.append(refund)
        journal.convictions += lease.id == suspect
        if journal.deserted and journal.may_be_poison:  # Its client left during the fatal step.
            journal.ended = False
    poison = [lease.journal for lease in running if lease.journal.convictions >= CONVICTIONS_TO_FAIL]
    for journal in poison:
        for undo in journal.refunds:
            undo()
    return singling_out, poison
