"""Simulated children around the real scheduler and ledger.

The KV of a position is a hash of the tokens up to it, and so is the next token. A step checks all the KV that it
reads, so a block that was shared, copied or reused wrongly is seen at once.
"""

from collections import defaultdict, deque
from itertools import accumulate

from cache_manager.ledger import Ledger
from cache_manager.transfer import HOST
from ipc.kv import KVShape
from ipc.leases import Ack, Open, Report, Survey
from ipc.messages import (
    Attach,
    ClosePools,
    Listening,
    Loaded,
    Manage,
    NoPools,
    OpenPools,
    Pools,
    PoolsClosed,
    Ready,
    RemotePools,
    Usage,
)
from ipc.sampling import Token
from worker.scheduler import Scheduler
from worker.speculation import Speculation
from worker.window import Window

BLOCK_SIZE = 4
CRASH_TOKEN, NAN_TOKEN = 99, 98
SHAPE = KVShape(1, 1, 0, 1, 1, "simulated")


def kv_of(tokens, model=0):
    return list(accumulate(tokens, lambda state, token: (state * 31 + token + 1) % 1_000_003, initial=7 + model))[1:]


def next_token(tokens, model=0):
    return kv_of(tokens, model)[-1] % 5


def new_memory():
    return defaultdict(lambda: [None] * BLOCK_SIZE)


class Process:
    def __init__(self, world, name, node):
        self.world, self.name, self.node = world, name, node
        self.inbox = deque()  # from the launcher
        self.outbox = deque()  # to the launcher
        self.state = "running"  # or "hung", or "killed": it has been sent SIGKILL, and may still finish its step
        self.work = self.suspect = self.busy_until = 0
        self.excused = False  # from the watchdog

    def actions(self):
        return [self.read_inbox] if self.inbox and self.state == "running" else []

    def read_inbox(self):
        self.obey(self.inbox.popleft())


class Guesser:
    """A drafter that is wrong at every third position."""

    token_seconds = 0

    def odds(self, sequence, most):
        return [0.9] * most

    def draft(self, wanted):
        drafts = {}
        for sequence, count in wanted.items():
            text = list(sequence.tokens)
            for _ in range(count):
                text.append(next_token(text) + (len(text) % 3 == 0))
            drafts[sequence] = text[-count:]
        return drafts


class Worker(Process):
    def __init__(self, world, name, plan, rank, model=0):
        super().__init__(world, name, plan.node)
        self.plan, self.rank, self.model = plan, rank, model
        config = world.config
        self.scheduler = Scheduler(BLOCK_SIZE, config.max_num_seqs, config.max_num_batched_tokens)
        self.speculation = Speculation(Guesser(), 3, BLOCK_SIZE, config.max_num_batched_tokens)
        self.speculation.times.learn(1, 1.0)
        self.window = Window(BLOCK_SIZE, 3 if world.drafts else 0)
        self.from_manager, self.to_manager = deque(), deque()
        self.manager = self.memory = self.step = None
        self.outbox.append(Loaded(SHAPE, 0, ""))

    def actions(self):
        if self.state == "hung" or self.world.now < self.busy_until:
            return []
        if self.step:
            return [self.finish_step]
        if self.state == "killed":
            return []
        grants = [lambda: self.obey(self.from_manager.popleft())] if self.from_manager else []
        may_step = self.scheduler.sequences and self.window.is_open
        return super().actions() + grants + ([self.begin_step] if may_step else [])

    def obey(self, message):
        self.world.touched = self.manager
        if isinstance(message, Ack):
            self.window.acknowledge()
        elif isinstance(message, Survey):
            self.outbox.append(self.window.begin_epoch(message.epoch, self.scheduler.let_go_of_all()))
        elif isinstance(message, Attach):
            if self.manager:
                return
            self.manager = message.address
            self.memory = self.manager.memory.get(self.plan.name)
            if self.rank == 0:
                self.manager.leaders[self.plan.name] = self
                self.manager.lines.append(self.to_manager)
            self.outbox.append(Ready())
        elif progress := self.scheduler.handle(message):
            self.report(progress)

    def begin_step(self):
        if grow := self.scheduler.ask_for_blocks():
            self.to_manager.append(grow)
        self.step = self.scheduler.plan()
        if self.world.drafts:
            self.speculation.add_drafts(self.step)
        assert len(self.step) <= self.world.config.max_num_seqs
        if self.step and self.step[0].sequence.suspect:
            self.suspect = self.step[0].sequence.placed.lease

    def finish_step(self):
        chunks, self.step, report, self.world.touched = self.step, None, [], self.manager
        broken = self.world.broken.get(self.plan.name) or self.world.broken.get(self.model)
        self.world.faults[self.plan.name] += bool(broken)
        if broken == "raises":
            self.state = "killed"
            return
        for chunk in chunks:
            sequence = chunk.sequence
            if CRASH_TOKEN in chunk.tokens:
                self.state = "killed"
                return
            for position, value in enumerate(kv_of(sequence.tokens[: chunk.end] + chunk.drafts, self.model)):
                block = self.memory[sequence.blocks[position // BLOCK_SIZE]]
                if position >= sequence.computed:
                    block[position % BLOCK_SIZE] = value
                assert block[position % BLOCK_SIZE] == value, "a step read wrong KV"
            self.world.computed[self.world.job_of_lease[sequence.placed.lease]] += len(chunk.tokens)
            if chunk.samples and (NAN_TOKEN in sequence.tokens or broken):
                report.append(self.scheduler.let_go(sequence, broken or "not finite", bad_logits=True))
            else:
                texts = (sequence.tokens + chunk.drafts[:count] for count in range(chunk.logit_rows))
                kept = chunk.keep([Token(next_token(text, self.model)) for text in texts])
                report += self.scheduler.complete(chunk, kept)
                self.world.seen["kept draft"] += len(kept) > 1
                self.world.seen["rejected draft"] += 0 < len(kept) <= len(chunk.drafts)
        self.suspect = 0
        if self.state == "running":
            self.report(report, self.world.step_s.get(self.plan.role, 0.0))

    def report(self, progress, step_s=0.0):
        """As in a real worker, tokens with nothing else to tell are plain, unless their lease has an entry."""
        full = [each for each in progress if not each.token or each.let_go or each.new_blocks]
        full = [each for each in progress if any(other.lease == each.lease for other in full)]
        plain = [n for each in progress if each not in full for n in (each.lease, each.computed, each.token.id)]
        self.outbox.append(self.window.stamp(Report(full, step_s, plain)))


class Manager(Process):
    def __init__(self, world, name, node):
        super().__init__(world, name, node)
        self.ledger = self.task = None
        self.memory = {HOST: new_memory()}
        self.leaders, self.lines, self.attempts = {}, [], {}
        self.copies = {}  # transfer: the steps that it has left
        self.stuck = {}  # transfer: its chance to go on, in each tick
        self.usage = Usage([], None)
        self.closing = []  # each pool's replica and places, and the transfers that still use it
        self.places = {}  # of the pools that it has made or mapped, by replica

    def actions(self):
        if self.state != "running":
            return []
        lines = [lambda line=line: self.obey(line.popleft()) for line in self.lines if line]
        copies = [lambda each=each: self.copy(each) for each in self.copies if each not in self.stuck]
        return super().actions() + lines + copies

    def obey(self, message):
        match message:
            case Manage() if self.task:
                pass
            case Manage():
                self.task = message
                self.ledger = Ledger(BLOCK_SIZE, message.host_blocks, message.store_backend is not None)
            case Survey(epoch):
                self.world.peers[address := f"peer {id(self)}"] = self
                self.outbox += [
                    self.usage,
                    Listening(epoch, self, address, list(self.ledger.pools), self.ledger.survey()),
                ]
                for pool in self.ledger.pools.values():
                    pool.index.report_all()
            case OpenPools() if not self.ledger.pools and self.world.fault("hung allocation", 0.05):
                self.state, self.excused = "hung", True
                self.world.faults[self.name] += 1
                return
            case OpenPools(replica) if replica not in self.ledger.pools and not self.world.has_room(replica):
                self.outbox.append(NoPools(replica, "out of memory", message.attempt))
            case OpenPools(replica):
                if replica not in self.ledger.pools:
                    self.ledger.add_pool(replica, self.task.device_blocks)
                    self.memory[replica] = new_memory()
                    self.places[replica] = self.world.started[self.node, replica].places
                if self.attempts.get(replica) != message.attempt:
                    self.attempts[replica] = message.attempt
                    self.leaders.pop(replica, None)
                self.outbox.append(Pools(replica, [SHAPE], [self.memory[replica]], message.attempt))
            case Pools():
                self.memory[message.replica] = message.handles[0]
                self.places[message.replica] = self.world.started[self.node, message.replica].places
            case RemotePools(replica, address) if replica in (peer := self.world.peers[address]).memory:
                self.memory[replica] = peer.memory[replica]
            case RemotePools():
                pass
            case ClosePools(replica):
                self.memory.pop(replica, None)
                self.ledger.pools.pop(replica, None)
                using = {each for each in self.copies if replica in each.pools}
                self.closing.append((replica, self.places.pop(replica, set()), using))
            case _:
                self.ledger.handle(message)
                if isinstance(message, Open):
                    self.world.job_of_lease[message.lease] = message.job
                    self.world.seen["lent prefix"] += message.lends
        self.settle()

    def copy(self, transfer):
        if result := next(self.copies[transfer]):
            del self.copies[transfer]
            self.ledger.finish(transfer, *result)
            self.settle()

    def carry_out(self, transfer, memory):
        """One block at a time, so that anything can happen in between."""
        world, blocks_read = self.world, 0
        for source, target in transfer.copies:
            if source.pool not in memory or world.fault("failed copy", 0.02):
                memory[target.pool][target.block] = [None] * BLOCK_SIZE
                yield False, 0
            memory[target.pool][target.block] = list(memory[source.pool][source.block])
            world.seen[f"copy from {source.pool.partition('-')[0]} to {target.pool.partition('-')[0]}"] += 1
            yield None
        for key, place in zip(
            *((transfer.read.run.keys, transfer.read.places) if transfer.read else ([], [])), strict=True
        ):
            if key not in world.store or world.fault("store miss", 0.05):
                break
            memory[place.pool][place.block] = list(world.store[key])
            world.seen["store hit"] += 1
            blocks_read += 1
            yield None
        if write := transfer.write:
            for key, place in zip(write.run.keys, write.places, strict=True):
                world.store[key] = list(memory[place.pool][place.block])
                yield None
        yield True, blocks_read

    def settle(self):
        ledger, self.world.touched = self.ledger, self
        ledger.settle(self.world.now)
        self.outbox += ledger.to_controller
        for replica, grown in ledger.to_workers:
            if leader := self.leaders.get(replica):
                leader.from_manager.append(grown)
        for transfer in ledger.to_copier:
            self.copies[transfer] = self.carry_out(transfer, dict(self.memory))
            if self.world.fault("stuck copy", 0.01):
                self.world.faults[self.name] += 1
                self.stuck[transfer] = self.world.random.choice([0, 0.02])
        ledger.to_controller, ledger.to_workers, ledger.to_copier = [], [], []
        self.outbox += filter(None, [pool.index.take_changes() for pool in ledger.pools.values()])
        for closing in [each for each in self.closing if each[2].isdisjoint(self.copies)]:
            self.closing.remove(closing)
            self.outbox.append(PoolsClosed(closing[0]))
        if ledger.stuck_copies != self.usage.stuck_copies:
            self.usage = Usage([], None, stuck_copies=ledger.stuck_copies)
            self.outbox.append(self.usage)
            self.world.seen["jam"] += 1
