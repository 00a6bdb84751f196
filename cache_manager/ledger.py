"""The ledger: which lease holds which block, and where a new lease's KV comes from. It does no I/O.

A block is held by every lease that has it and every transfer that touches it, and is reused only when all have let
go. Running leases grow before waiting ones are admitted. If a lease cannot grow, the last in `Precedence` is preempted,
so some lease always goes on. A waiting lease has another preempted only if it is urgent, has a higher priority, or the
other has more than its share.
"""

import math
from bisect import insort
from collections.abc import Callable
from itertools import takewhile

from cache_manager.block_index import BlockIndex
from cache_manager.keys import chain
from cache_manager.precedence import Precedence
from cache_manager.records import Allocation, Move, PoolAccount
from cache_manager.stores.protocol import BlockRun
from cache_manager.tier_counts import TierCounts
from cache_manager.transfer import HOST, Location, StoreRun, Transfer
from ipc.leases import Advance, End, Feed, Filled, Grow, Grown, HeldLease, Open, Preempt, Source, blocks_wanted

TRANSFER_DEADLINE_S = 10.0
_STORE_READ_S_PER_BLOCK = 0.5  # on top of that; the store link gives up on a slow store sooner


class Ledger:
    def __init__(self, block_size: int, host_blocks: int, has_store: bool) -> None:
        self.block_size = block_size
        self.host = BlockIndex(HOST, host_blocks)
        self.pools: dict[str, PoolAccount] = {}
        self.leases: dict[int, Allocation] = {}
        self.moves: dict[Transfer, Move] = {}
        self.tiers = TierCounts(self.pools, block_size, has_host_pool=host_blocks > 0)
        self._has_store = has_store
        self._now = 0.0
        self._last_moved = 0.0  # when a transfer last made progress or ended
        # What comes out. The caller empties these.
        self.to_controller: list[Filled | Preempt] = []
        self.to_workers: list[tuple[str, Grown]] = []
        self.to_copier: list[Transfer] = []

    def add_pool(self, replica: str, blocks: int) -> None:
        self.pools[replica] = PoolAccount(BlockIndex(replica, blocks))

    def handle(self, message: Open | Feed | Advance | End | Grow) -> None:
        match message:
            case Open():
                self._open(message)
            case Feed():
                self._feed(self.leases[message.lease], message.source)
            case Advance():
                self._advance(self.leases[message.lease], message)
            case End():
                self._end(self.leases.pop(message.lease), message)
            case Grow():
                for lease_id, total in zip(message.leases, message.totals, strict=True):
                    if lease := self.leases.get(lease_id):
                        lease.pool.growing[lease] = total

    def finish(self, transfer: Transfer, copied: bool, blocks_read: int) -> None:
        """A transfer has ended. `copied` says whether its copies worked, and `blocks_read` how many the store had."""
        move = self.moves.pop(transfer)
        if transfer.has_work:
            self._last_moved = self._now
        if copied:
            self.tiers.note_transfer(transfer, blocks_read)
            for key, block in move.spills.items():
                self.host.publish(block, key)
        if move.then and not move.stuck and move.lease.id in self.leases:
            move.then(copied, blocks_read)
        for index, block in move.held:
            index.release(block)

    def settle(self, now: float) -> None:
        """Note stuck transfers, grow leases and admit waiting ones. Call it after each round of events, and if idle."""
        self._now = now
        for move in self.moves.values():
            if move.progress != move.transfer.progress:
                move.progress, move.deadline = move.transfer.progress, max(move.deadline, now + TRANSFER_DEADLINE_S)
                self._last_moved = now
            if not move.stuck and now > move.deadline:
                # Its blocks stay held, since it may yet write to them. The request starts again on others.
                move.stuck = True
                if move.then:
                    self._preempt(move.lease)
        for pool in self.pools.values():
            if self._grow_all(pool):
                self._admit_all(pool)

    def survey(self) -> list[HeldLease]:
        """List the leases for a new controller. Those that still wait are ended, as nothing keeps their sources."""
        for pool in self.pools.values():
            for lease in list(pool.waiting):
                self.handle(End(lease.id, True))
        for lease in self.leases.values():
            lease.preempted = False  # The last controller may not have acted on it.
        filling = {move.lease for move in self.moves.values() if move.fills}
        return [lease.describe(self.block_size, is_filling=lease in filling) for lease in self.leases.values()]

    @property
    def stuck_copies(self) -> int:
        """How many transfers are late. It is 0 while any still moves, since they may only be waiting behind it."""
        is_still = self._now > self._last_moved + TRANSFER_DEADLINE_S
        return sum(1 for move in self.moves.values() if move.stuck) if is_still else 0

    # Admission

    def _open(self, message: Open) -> None:
        keys = list(chain(message.root, message.tokens, self.block_size, message.pictures))
        lease, source = Allocation(message, self.pools[message.replica], list(message.tokens), keys), message.source
        self.leases[message.lease] = lease
        if message.blocks_owed:  # It has given way before, so its partly filled block may be cached.
            lease.tail = lease.tail_key(self.block_size)
        if message.lends:
            index = lease.pool.index
            for key in takewhile(index.block_of.__contains__, keys[: (len(lease.tokens) - 1) // self.block_size]):
                index.hold(index.block_of[key])
                lease.blocks.append(index.block_of[key])
            self._report_filled(lease, len(lease.blocks) * self.block_size)
        elif source and source.replica == message.replica:
            # Taking over needs no new block, so it never waits for room that its own source holds.
            for block in self.leases[source.lease].blocks:
                lease.pool.index.hold(block)
                lease.blocks.append(block)
            self._enrol(lease)
            self._report_filled(lease, source.count)
        else:
            insort(lease.pool.waiting, lease, key=lambda waiting: waiting.opened.arrival)

    def _admit_all(self, pool: PoolAccount) -> None:
        for lease in Precedence(pool).waiting() if len(pool.waiting) > 1 else list(pool.waiting):
            origins, count = self._find(lease)
            if self._is_coming(lease, len(origins)):
                continue
            own = [place.block for place in origins if place.pool == pool.index.name]
            # A findable block is never written again, so one that the lease would write into is copied.
            shared = {i for i, place in enumerate(origins[: count // self.block_size]) if place.pool == pool.index.name}
            total = blocks_wanted(len(lease.tokens), lease.opened.max_len, self.block_size)
            idle = [block for block in own if block not in pool.index.holds]  # Holding one takes it from the available.
            needed = total - len(shared) + len(idle)
            if needed > pool.index.available and len(own) > len(shared):
                # No room for both that block and its copy: compute it instead.
                dropped = origins.pop()
                if dropped.block not in pool.index.holds:
                    needed -= 1
                count = len(origins) * self.block_size
            if needed > pool.index.available:
                self._make_room(pool, None if lease.opened.urgent else lease, needed)
                return
            pool.waiting.remove(lease)
            self._admit(lease, origins, shared, count, total)

    def _find(self, lease: Allocation) -> tuple[list[Location], int]:
        """The nearest copy of each leading block, and how many tokens they cover: at most all but one."""
        size, limit = self.block_size, len(lease.tokens) - 1
        source = None if self._jammed else lease.opened.source
        others = [pool.index for pool in self.pools.values() if pool is not lease.pool]
        tiers = [lease.pool.index] if self._jammed else [lease.pool.index, *others, self.host]
        origins: list[Location] = []
        count = 0
        while count < limit and count % size == 0:
            i = len(origins)
            keys, is_partly_filled = lease.keys[i : i + 1], count + size > limit
            if is_partly_filled:
                keys.append(lease.tail)
            places = (Location(tier.name, tier.block_of[key]) for tier in tiers for key in keys if key in tier.block_of)
            if (place := next(places, None)) and not (self._jammed and is_partly_filled):
                origins.append(place)
                count = min(count + size, limit)
            elif source and source.count > count:
                origins.append(Location(source.replica, source.blocks[i]))
                count = min(count + size, source.count)
            else:
                break
        return origins, count

    def _is_coming(self, lease: Allocation, block: int) -> bool:
        """Whether the first missing block is worth waiting for: it is being computed here, or moved to the host pool.

        A lease with a source never waits for a block to be computed, since the lease that computes it may in turn be
        waiting for that source to end.
        """
        if block >= len(lease.keys):
            return False
        key = lease.keys[block]
        if lease.opened.source is None and lease.promise(key) in lease.pool.promised:
            return True
        return any(key in move.spills and not move.stuck for move in self.moves.values())

    def _admit(self, lease: Allocation, origins: list[Location], shared: set[int], count: int, total: int) -> None:
        """Give the lease `total` blocks. The origins in `shared` are used where they are, and the rest are copied."""
        size, index = self.block_size, lease.pool.index
        move = Move(lease, fills=True)
        for place in origins:  # first, so that taking blocks evicts none of these
            self._hold(move, place)
        self._forget([lease.tail])
        for i in range(total):
            if i in shared:
                index.hold(origins[i].block)
            lease.blocks.append(origins[i].block if i in shared else self._take(move))
        fills = [i for i in range(len(origins)) if i not in shared]
        move.transfer.copies += [(origins[i], self._place(move, i)) for i in fills]
        if self._uses_store(lease) and count % size == 0 and len(origins) < len(lease.keys):
            move.transfer.read = self._store_run(move, len(origins), len(lease.keys))

        def report(copied: bool, blocks_read: int) -> None:
            found = min(count + blocks_read * size, len(lease.tokens) - 1)
            # After a failure, only the leading shared blocks count; a shared block further on must not be rewritten.
            if copied or not fills:
                stored = {"store": found - count} if move.transfer.read else {}
                self._report_filled(lease, found, self.tiers.found(origins, count, lease.opened.source) | stored)
            elif any(i > fills[0] for i in shared):
                self._preempt(lease)
            else:
                self._report_filled(lease, fills[0] * size)

        self._enrol(lease)
        self._start(move, report)

    def _enrol(self, lease: Allocation) -> None:
        """Count the lease as admitted, and promise its keys: leases with the same prefix then wait for it."""
        lease.pool.admitted.add(lease)
        lease.promised = set(lease.keys)
        lease.pool.promised.update(map(lease.promise, lease.promised))

    def _feed(self, lease: Allocation, source: Source) -> None:
        move = Move(lease, fills=True)
        wanted = range(lease.filled // self.block_size, math.ceil(source.count / self.block_size))
        if not self._jammed:
            move.transfer.copies = [(Location(source.replica, source.blocks[i]), self._place(move, i)) for i in wanted]
        fed = source.count if move.transfer.copies else lease.filled
        intact = wanted.start * self.block_size  # A failed copy may have spoilt the partly filled block.
        self._start(move, lambda copied, _: self._report_filled(lease, fed if copied else intact))

    def _report_filled(self, lease: Allocation, count: int, found: dict[str, int] | None = None) -> None:
        lease.filled = count
        self.to_controller.append(Filled(lease.id, list(lease.blocks), count, found or {}))

    # Growth and preemption

    def _grow_all(self, pool: PoolAccount) -> bool:
        """Returns whether every lease got the blocks that it asked for."""
        for lease in sorted(pool.growing, key=lambda growing: growing.opened.arrival):
            missing = pool.growing[lease] - len(lease.blocks)
            if missing > pool.index.available:
                self._make_room(pool)
                return False
            del pool.growing[lease]
            self._grow(lease, missing)
        return True

    def _grow(self, lease: Allocation, missing: int) -> None:
        move = Move(lease)
        blocks = [self._take(move) for _ in range(missing)]
        move.held += [(lease.pool.index, block) for block in blocks]  # They join the lease once they have been spilled.

        def grant(_copied: bool, _blocks_read: int) -> None:
            for block in blocks:
                lease.pool.index.hold(block)
            lease.blocks += blocks
            self.to_workers.append((lease.opened.replica, Grown(lease.id, blocks)))

        self._start(move, grant)

    def _make_room(self, pool: PoolAccount, waiting: Allocation | None = None, needed: int = 0) -> None:
        """Preempt one lease, unless room is already on its way. For a `waiting` lease, only one that owes it room."""
        moving = any(index is pool.index for move in self.moves.values() if not move.stuck for index, _ in move.held)
        if not moving and not any(lease.preempted for lease in pool.admitted):
            order = Precedence(pool)
            victim = order.owing(waiting, needed) if waiting else order.last(pool.admitted)
            if victim:
                self._preempt(victim)

    def _preempt(self, lease: Allocation) -> None:
        lease.preempted = True
        self.to_controller.append(Preempt(lease.id))

    # Publishing and ending

    def _advance(self, lease: Allocation, message: Advance) -> None:
        size = self.block_size
        lease.tokens += message.new_tokens
        parent = lease.keys[-1] if lease.keys else lease.opened.root
        lease.keys += list(chain(parent, lease.tokens, size, lease.opened.pictures, len(lease.keys)))
        first, lease.published = lease.published, message.count // size
        for i in range(first, lease.published):
            lease.pool.index.publish(lease.blocks[i], lease.keys[i])
        if message.is_last and message.count % size:
            lease.pool.index.publish(lease.blocks[lease.published], lease.tail_key(size))
        self._withdraw_promises(lease, lease.promised.intersection(lease.keys[first : lease.published]))
        first_computed = max(first, lease.filled // size)
        if self._uses_store(lease) and first_computed < lease.published:
            move = Move(lease)
            move.transfer.write = self._store_run(move, first_computed, lease.published)
            self._start(move, None)

    def _end(self, lease: Allocation, message: End) -> None:
        pool = lease.pool
        if not lease.blocks and not lease.opened.lends:
            pool.waiting.remove(lease)
        pool.admitted.discard(lease)
        pool.growing.pop(lease, None)
        self._withdraw_promises(lease, set(lease.promised))
        for block in reversed(lease.blocks):  # A prefix outlasts its continuations.
            pool.index.release(block)
        if not message.keep:
            self._forget([*lease.keys[message.blocks_read :], lease.tail])

    def _forget(self, keys: list[bytes]) -> None:
        for index in [self.host, *(each.index for each in self.pools.values())]:
            for key in keys:
                index.forget(key)

    def _withdraw_promises(self, lease: Allocation, keys: set[bytes]) -> None:
        lease.promised -= keys
        for promise in map(lease.promise, keys):
            lease.pool.promised[promise] -= 1
            if not lease.pool.promised[promise]:
                del lease.pool.promised[promise]

    # Moves

    @property
    def _jammed(self) -> bool:
        """While a transfer is stuck, no other is planned: whatever needs a copy is a miss."""
        return any(move.stuck for move in self.moves.values())

    def _uses_store(self, lease: Allocation) -> bool:
        return self._has_store and not self._jammed and not lease.opened.private

    def _take(self, move: Move) -> int:
        """Take a block of the lease's pool. What it held goes to the host pool first."""
        index = move.lease.pool.index
        block, evicted = index.take()
        if evicted and evicted not in self.host.block_of and self.host.available and not self._jammed:
            move.spills[evicted], _ = self.host.take()
            move.held.append((self.host, move.spills[evicted]))
            self._hold(move, Location(index.name, block))
            move.transfer.copies.append((Location(index.name, block), Location(HOST, move.spills[evicted])))
        return block

    def _hold(self, move: Move, place: Location) -> None:
        """Hold a block that the move touches. One in another manager's pool is kept by its source's lease."""
        if place.pool == HOST:
            index = self.host
        elif place.pool in self.pools:
            index = self.pools[place.pool].index
        else:
            return
        index.hold(place.block)
        move.held.append((index, place.block))

    def _place(self, move: Move, i: int) -> Location:
        place = Location(move.lease.pool.index.name, move.lease.blocks[i])
        self._hold(move, place)
        return place

    def _store_run(self, move: Move, first: int, end: int) -> StoreRun:
        lease = move.lease
        first_image = min((picture.start for picture in lease.opened.pictures), default=None)
        tokens = lease.tokens[: end * self.block_size]
        run = BlockRun(lease.keys[first:end], tokens, first, lease.opened.salted, first_image)
        return StoreRun(run, [self._place(move, i) for i in range(first, end)])

    def _start(self, move: Move, then: Callable[[bool, int], None] | None) -> None:
        transfer = move.transfer
        reading_s = len(transfer.read.places) * _STORE_READ_S_PER_BLOCK if transfer.read else 0
        move.then, move.deadline = then, self._now + TRANSFER_DEADLINE_S + reading_s
        self.moves[transfer] = move
        if transfer.has_work:
            self.to_copier.append(transfer)
        else:
            self.finish(transfer, True, 0)
