"""Finds the request that kills workers. Each death strikes all that were running, until a suspect dies alone."""

from launcher.control.journal import STRIKES_TO_SUSPECT, Charge, Journal
from launcher.control.state import State
from launcher.control.units import Replica

CONVICTIONS_TO_FAIL = 2


def strike(state: State, replica: Replica) -> tuple[bool, list[Journal]]:
    """Returns whether the death served to single a request out, and the requests that it has shown to be poison."""
    running = [lease for lease in replica.leases.values() if lease.has_writer]
    singling_out = any(
        0 < lease.journal.strikes < STRIKES_TO_SUSPECT or lease.id == replica.suspect for lease in running
    )
    # The fault may as well be the replica's, and a death that is put down to a request spends no budget.
    if running and (singling_out or not replica.has_computed):
        replica.doubted = True
    for lease in running:
        journal = lease.journal
        journal.strikes += 1
        journal.charges.append(Charge(replica.name, state.now))
        if lease.id == replica.suspect:
            journal.convictions += 1
        if journal.deserted and journal.may_be_poison:  # Its client left during the fatal step.
            journal.ended = False
    poison = [lease.journal for lease in running if lease.journal.convictions >= CONVICTIONS_TO_FAIL]
    for journal in poison:
        for charge in journal.charges:
            if charged := state.replicas.get(charge.replica):
                charged.budget.refund(charge.at)
    return singling_out, poison
