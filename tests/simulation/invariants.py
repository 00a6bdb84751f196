"""What must hold after every event."""

from collections import Counter

from tests.simulation.processes import BLOCK_SIZE, Manager, Worker


def check(manager, processes):
    """Of a cache manager and its workers, when one of them has acted."""
    if manager.state == "running":
        check_holds(manager.ledger)
        check_promises(manager.ledger)
        check_writers(manager, [each for each in processes if isinstance(each, Worker) and each.manager is manager])


def check_holds(ledger):
    moving = [held for move in ledger.moves.values() for held in move.held]
    for index in [ledger.host, *(pool.index for pool in ledger.pools.values())]:
        leased = [block for lease in ledger.leases.values() if lease.pool.index is index for block in lease.blocks]
        holds = Counter(leased + [block for owner, block in moving if owner is index])
        assert dict(holds) == index.holds, "a block leaked, or is in use without a hold"
        assert index.highest_taken == len(index.holds) + index.idle + len(index._free), "a block leaked"


def check_promises(ledger):
    for pool in ledger.pools.values():
        if pool.waiting:
            coming = Counter(lease.promise(key) for lease in pool.admitted for key in lease.promised)
            assert coming == pool.promised, "a lease would wait for a prefix that none is computing"


def check_shares(state):
    """Of the controller, after each turn."""
    queue, journals = state.queue, state.journals.values()
    requests = {journal.request for journal in journals}
    assert (len(queue), queue.requests) == (sum(journal.queued for journal in journals), len(requests))
    for share in queue.shares.values():
        own = [request for request in requests if request.share is share]
        assert share.waiting == sorted(each.filing for each in own if each.queued), "a request lost its place"
        assert share.holding == sorted(each.filing for each in own if each.seated), "a request lost its place"
        assert (share.requests, share.slots) == (len(own), sum(len(each.seated) for each in own))
    for journal in journals:
        if journal.job.model != state.serving:
            assert not journal.queued and (journal in state.finishing) <= (not journal.home or journal.releasing)
        elif not (journal.releasing or journal.id in state.parked):
            assert journal.queued == (not journal.home) != (journal in journal.request.seated), "a job has no place"
    homes = [each for each in state.replicas.values() if each.takes_requests and each.role != "prefill"]
    homes = [each for each in homes if each.model == state.serving]
    assert not queue or all(len(each.leases) >= state.config.max_num_seqs for each in homes), "a slot idles"


class Turns:
    """Watches one controller's jobs give way."""

    def __init__(self, placement, seen):
        self.seen, self.gave_at, self.reached = seen, {}, {}  # each job's full blocks when it last gave way, and since
        self.publish, placement.leases.publish = placement.leases.publish, self.note_blocks
        self.find_exchange, placement.fairness.find_exchange = placement.fairness.find_exchange, self.watch

    def note_blocks(self, lease, **how):
        self.reached[lease.journal] = max(self.reached.get(lease.journal, 0), lease.count // BLOCK_SIZE)
        self.publish(lease, **how)
        self.seen["kept a partly filled block"] += how.get("is_last", False)

    def watch(self, can_give):
        if exchange := self.find_exchange(can_give):
            giver, taker = exchange.giver.request, exchange.taker.request
            assert giver.share is not taker.share or giver.priority >= taker.priority, "the urgent gave way"
            kind = (
                "tenant"
                if giver.share is not taker.share
                else "priority"
                if giver.priority > taker.priority
                else "request"
            )
            self.seen[f"gave a slot to a {kind}"] += 1
            if exchange.giver.home.blocks:
                job = exchange.giver
                assert self.reached.get(job, 0) > self.gave_at.get(job, -1), (
                    "a job gave way twice without gaining a block"
                )
                self.gave_at[job], self.reached[job] = job.home.count // BLOCK_SIZE, 0
        return exchange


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
