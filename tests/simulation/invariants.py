"""What must hold after every event."""

from collections import Counter

from tests.simulation.processes import BLOCK_SIZE, Manager, Worker


def check(manager, processes):
    """Of a cache manager and its workers, when one of them has acted."""
    if manager.state == "running":
        check_holds(manager.ledger)
        check_writers(manager, [each for each in processes if isinstance(each, Worker) and each.manager is manager])


def check_holds(ledger):
    moving = [held for move in ledger.moves.values() for held in move.held]
    for index in [ledger.host, *(pool.index for pool in ledger.pools.values())]:
        leased = [block for lease in ledger.leases.values() if lease.pool.index is index for block in lease.blocks]
        holds = Counter(leased + [block for owner, block in moving if owner is index])
        assert dict(holds) == index.holds, "a block leaked, or is in use without a hold"
        assert index.highest_taken == len(index.holds) + index.idle + len(index._free), "a block leaked"


def check_writers(manager, workers):
    """A worker that has not been reaped may write to any block of a sequence from its computed count on."""
    written = [
        (worker.plan.name, block)
        for worker in workers
        for sequence in worker.scheduler.sequences.values()
        for block in sequence.blocks[sequence.computed // BLOCK_SIZE :]
    ]
    for pool, block in written:
        index = manager.ledger.pools[pool].index
        assert block in index.holds, "a block has a writer but is free for another"
        assert block not in index.key_of, "a findable block has a writer"
    for transfer in manager.copies:
        pool = manager.ledger.moves[transfer].lease.pool
        is_closed = pool not in manager.ledger.pools.values()  # A pool that now has its name is other memory.
        targets = {target for _, target in transfer.copies} | set(transfer.read.places if transfer.read else [])
        written += [target for target in targets if not (is_closed and target.pool == pool.index.name)]
    assert len(written) == len(set(written)), "a block has two writers"


def check_places(plan, processes):
    """A replica starts only where no other's pool is open, unless a cache manager has let the deadline pass."""
    for manager in processes:
        if isinstance(manager, Manager) and manager.node == plan.node and not (manager.excused or manager.stuck):
            held = [places for replica, places in manager.places.items() if replica != plan.name]
            held += [places for replica, places, _ in manager.closing if replica != plan.name]
            assert all(map(plan.places.isdisjoint, held)), "a replica started where a pool was still open"
