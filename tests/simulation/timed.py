"""The real controller in virtual time, over workers whose steps take as long as a model's and compute nothing.

Pools are never full, no prefix is shared, and messages and copies take no time. What is left is what decides a split
of the devices: the queues, the batches, the hand-off, and the time that a replica takes to leave and to start.
"""

import heapq
import itertools
import math
import random
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

from ipc.leases import Feed, Filled, Open, Place, Progress, Released, Report, Survey, Withdraw
from ipc.messages import Attach, ClosePools, Listening, Loaded, OpenPools, Pools, PoolsClosed, Ready
from ipc.sampling import Sampling, Token
from launcher.control.controller import Controller
from launcher.devices.inventory import Inventory
from launcher.planning.plan import worker_name
from launcher.protocol.control import (
    Census,
    Death,
    FreeMemory,
    Govern,
    HostJoined,
    Kill,
    Record,
    StartReplica,
    TakeCensus,
    Tick,
)
from launcher.protocol.events import Event, Figures, Poll
from launcher.protocol.jobs import Choices, Entry, Failure, Job, JobEvent, Notes, Output, Resubmit, Resubmitted, Submit
from launcher.protocol.mail import Address
from launcher.protocol.names import FIRST_LAUNCHER, LAUNCHER
from launcher.settings.config import Config
from launcher.settings.rules import resolve
from tests.decisions import model_of
from tests.simulation.processes import SHAPE

FIRST, FRONT_END = Address("", FIRST_LAUNCHER), Address("", "frontend-0")
MAX_LEN, TICK_S = 8192, 0.5
TOKEN = Token(1)


class Costs(NamedTuple):
    """In seconds, on one device. benchmarks/autoscale_costs.py measures them."""

    step_s: float
    row_s: float  # for each request that a step decodes
    context_s: float  # for each token that such a request has
    prompt_token_s: float
    prompt_context_s: float  # for each token before it
    start_s: float  # of a replica


SMOLLM2 = Costs(0.0129, 0.00291, 2.81e-06, 0.00275, 7.55e-07, 0.7)


class Phase(NamedTuple):
    seconds: float
    per_s: float  # Requests arrive at random.
    prompt: int  # the mean; lengths are spread evenly from half of it to one and a half times it
    answer: int


@dataclass(eq=False)
class Request:
    at: float
    prompt: int
    answer: int
    first_at: float = math.inf
    last_at: float = math.inf

    def is_within(self, first_token_s, between_tokens_s):
        is_steady = self.last_at - self.first_at <= between_tokens_s * (self.answer - 1)
        return self.first_at - self.at <= first_token_s and is_steady


def arrivals(phases, seed):
    rng, requests, end = random.Random(seed), [], 0.0
    for phase in phases:
        now, end = end, end + phase.seconds
        while phase.per_s and (now := now + rng.expovariate(phase.per_s)) < end:
            lengths = (max(round(mean * rng.uniform(0.5, 1.5)), 2) for mean in (phase.prompt, phase.answer))
            requests.append(Request(now, *lengths))
    return requests


@dataclass(eq=False)
class Worker:
    """A replica's rank 0. It plans a step as `worker.scheduler` does."""

    address: Address
    ranks: int
    sequences: dict = field(default_factory=dict)  # by lease: the tokens computed, those known, and the most
    withdrawn: list = field(default_factory=list)
    is_stepping: bool = False

    def let_go(self):
        gone, self.withdrawn = [each for each in self.withdrawn if each in self.sequences], []
        return [Progress(lease, self.sequences.pop(lease)[0], [], None, True) for lease in gone]

    def step(self, config, costs):
        progress, plain, prompts, context = [], [], [], 0
        for lease, sequence in list(self.sequences.items())[: config.max_num_seqs]:
            _, known, most = sequence
            if sequence[0] + 1 < known:
                prompts.append(lease)
                continue
            context += known
            sequence[0], sequence[1] = known, known + 1
            if known + 1 < most:
                plain += (lease, known, TOKEN.id)
            else:
                progress.append(Progress(lease, self.sequences.pop(lease)[0], [], TOKEN, True))
        rows = len(progress) + len(plain) // 3
        seconds, budget = costs.step_s + costs.row_s * rows + costs.context_s * context, config.max_num_batched_tokens
        budget -= rows
        for lease in prompts:
            computed, known, most = sequence = self.sequences[lease]
            if not (length := min(known - computed, budget)):
                break
            budget -= length
            seconds += length * (costs.prompt_token_s + costs.prompt_context_s * (computed + length / 2))
            samples = computed + length == known
            sequence[0], sequence[1] = computed + length, known + samples
            progress.append(Progress(lease, sequence[0], [], TOKEN if samples else None, sequence[1] == most))
            if sequence[1] == most:
                del self.sequences[lease]
        return Report(progress, seconds / self.ranks, plain)


class TimedCluster:
    def __init__(self, costs=SMOLLM2, hosts=None, **settings):
        """`hosts` has each one's number of devices and its role, by node."""
        config = Config(
            model="simulated", device="cpu", max_model_len=MAX_LEN, num_gpu_blocks_override=1 << 14, **settings
        )
        self.config = resolve(config).model_copy(update={"enable_prefix_caching": False})
        self.costs, self.now, self.record = costs, 0.0, None
        self.events, self.view, self.requests, self.workers = [], {}, [], {}
        self._inbox, self._agenda, self._order = [], [], itertools.count()
        offers = [
            HostJoined(node, node, Inventory("cpu", [f"cpu:{n}" for n in range(size)], list(range(size)), {}, {}), role)
            for node, (size, role) in (hosts or {"": (16, None)}).items()
        ]
        task = Govern(1, 0.0, {}, model_of(self.config), offers)
        self.controller = Controller(task, self.config, SimpleNamespace(suspect=0))
        self.state = self.controller.state
        self._tick()
        self.run_until(lambda: self.state.has_served)

    @property
    def split(self):
        return self.state.placed["prefill"], self.state.placed["decode"]

    @property
    def moves(self):
        return [event.text for event in self.events if event.kind == "autoscaled"]

    def tell(self, message, sender=FIRST):
        self._inbox.append((sender, message))

    def later(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, arguments))

    def offer(self, phases, seed=0):
        """Returns when the last phase has ended."""
        for request in arrivals(phases, seed):
            self.later(request.at, self._submit, request)
        end = self.now + sum(phase.seconds for phase in phases)
        self.run_until(lambda: self.now >= end, end - self.now + 1)

    def finish(self):
        self.run_until(lambda: not self.state.journals)

    def run_until(self, condition, most_s=7200):
        deadline = self.now + most_s
        while not condition():
            assert self.now <= deadline and not self.state.fatal, self.state.fatal or "it never came to that"
            if not self._inbox:
                self.now, _, action, arguments = heapq.heappop(self._agenda)
                action(*arguments)
            while self._inbox:
                events, self._inbox = self._inbox, []
                for to, message in self.controller.handle(events):
                    self._deliver(to, message)

    def _tick(self):
        self.tell(Tick(self.now))
        if self.now % 1 == 0:
            self.tell(Poll(1))
        self.later(TICK_S, self._tick)

    def _submit(self, request):
        request.at = self.now
        self.requests.append(request)
        job = Job([TOKEN.id] * request.prompt, Sampling(), request.answer, [])
        self.tell(Submit([Choices(job, [Entry(len(self.requests), 0, [], Notes(0, 0, 0))])]), FRONT_END)

    def _deliver(self, to, message):
        if to == FRONT_END:
            for each in message:
                if isinstance(each, JobEvent):
                    self._hear_job(self.requests[each.job_id - 1], each.event)
        elif to == FIRST:
            self._hear_controller(message)
        elif to.name == LAUNCHER:
            self._play_launcher(to, message)
        elif worker := self.workers.get(to.name):
            self._play_worker(worker, message)
        elif to.name in self.state.managers:
            self._play_manager(to, message)

    def _hear_job(self, request, event):
        assert not isinstance(event, Failure) or event.status == 429, event
        if isinstance(event, Output):
            request.first_at = min(request.first_at, self.now)
            request.last_at = self.now if event.finish_reason else math.inf

    def _hear_controller(self, message):
        match message:
            case Event():
                self.events.append(message)
            case Figures():
                self.view = message.view or self.view
            case Record():
                self.record = message

    def _play_launcher(self, launcher, order):
        match order:
            case TakeCensus(epoch):
                self.tell(Census(epoch, [], [] if launcher.node else [FRONT_END.name], FreeMemory(1 << 40)), launcher)
                if not launcher.node:
                    self._inbox += [(FRONT_END, Resubmit(epoch)), (FRONT_END, Resubmitted())]
            case StartReplica(plan):
                for rank in range(len(plan.devices)):
                    address = Address(plan.node, worker_name(plan.name, rank))
                    self.workers[address.name] = Worker(address, len(plan.devices))
                    self.later(self.costs.start_s, self.tell, Loaded(SHAPE, 0, ""), address)
            case Kill(name):
                self.workers.pop(name, None)
                self.tell(Death(name, "was killed", [], 0), launcher)

    def _play_manager(self, manager, message):
        match message:
            case Open() | Feed():
                self.tell(Filled(message.lease, [0], message.source.count if message.source else 0), manager)
            case Survey(epoch):
                self.tell(Listening(epoch, ""), manager)
            case OpenPools(replica, _, attempt):
                self.tell(Pools(replica, [SHAPE], [], attempt), manager)
            case ClosePools(replica):
                self.tell(PoolsClosed(replica), manager)

    def _play_worker(self, worker, message):
        match message:
            case Place():
                worker.sequences[message.lease] = [message.computed, len(message.tokens), message.max_len]
            case Withdraw(lease):
                worker.withdrawn.append(lease)
            case Attach():
                self.tell(Ready(), worker.address)
            case Survey(epoch):
                self.tell(Released(epoch, [], []), worker.address)
        if not worker.is_stepping:
            self._step(worker, None)

    def _step(self, worker, finished):
        if self.workers.get(worker.address.name) is not worker:
            return
        if finished:
            self.tell(finished, worker.address)
        if worker.withdrawn:
            self.tell(Report(worker.let_go()), worker.address)
        worker.is_stepping = bool(worker.sequences)
        if worker.is_stepping:
            report = worker.step(self.config, self.costs)
            self.later(report.step_s, self._step, worker, report)
