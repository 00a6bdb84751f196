"""Finds a poison request: one that kills every worker that runs it.

When a worker dies, each job that it was running gets a strike. A job with two strikes is a suspect, and runs in steps
of its own. A death in such a step convicts it, and a job with two convictions is failed.
"""

from launcher.control.journal import STRIKES_TO_SUSPECT, Charge, Journal
from launcher.control.state import State
from launcher.control.units import Replica

CONVICTIONS_TO_FAIL = 2


def strike(state: State, replica: Replica) -> tuple[bool, list[Journal]]:
    """Returns whether this death helps to single out a poison job, and the jobs that it has proved to be poison."""
    running = [lease for lease in replica.leases.values() if lease.has_writer]
    singling_out = any(
        0 < lease.journal.strikes < STRIKES_TO_SUSPECT or lease.id == replica.suspect for lease in running
    )
    # A death that is put down to a job spends no restart budget. The replica may be at fault all the same, so it must
    # pass a probe before it gets jobs again.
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
