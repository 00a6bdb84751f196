"""Simulated launchers, and front ends around the real journals. Every link is a queue, so every message can be late."""

from collections import deque
from dataclasses import replace

from ipc.messages import Loaded, Ready
from launcher.devices.inventory import Inventory
from launcher.frontend.journals import Journals
from launcher.planning.plan import worker_name
from launcher.protocol.control import (
    Census,
    Death,
    FreeMemory,
    FrontEndGone,
    HostJoined,
    Kill,
    ProcessState,
    Record,
    StartManager,
    StartReplica,
    TakeCensus,
)
from launcher.protocol.events import Answer
from launcher.protocol.front_ends import Standing
from launcher.protocol.jobs import JobEvent, Recall, Tokens
from launcher.protocol.mail import Address
from launcher.protocol.models import FETCHING, KeepModels, ModelFetched
from launcher.protocol.names import LAUNCHER
from tests.simulation import invariants
from tests.simulation.processes import Manager, Worker

INVENTORY = Inventory("cpu", [f"cpu:{index}" for index in range(12)], [0, 1, 2, 3], {}, {})
MEMORY = FreeMemory(1 << 40)


class FrontEnd:
    def __init__(self, world, name):
        self.name, self.inbox, self.outbox = name, deque(), deque()
        self.journals = Journals(self.outbox.append, lambda: next(world.ids))
        self.clients, self.changes, self.model = [], {}, 0

    def read_inbox(self):
        match message := self.inbox.popleft():
            case Tokens():
                self.journals.hear_tokens(message)
            case JobEvent():
                self.journals.hear_event(message)
            case Answer():
                self.changes.pop(message.id, None)  # Its predecessor may have asked.
            case Standing() if message.model != self.model:
                self.model = message.model
                for client in self.clients:
                    client.begin_again()
            case Recall():
                self.journals.recall(message)
                self.outbox += self.changes.values()

    def cut_clients(self):
        for client in self.clients:
            client.done = True


class Host:
    def __init__(self, world, node):
        self.world, self.node = world, node
        self.offer = HostJoined(node, f"launcher {next(world.ids)}", INVENTORY)
        self.processes, self.states = {}, {}
        self.front_ends = {name: FrontEnd(world, name) for name in ("frontend-0", "frontend-1")}
        self.down, self.up = deque(), deque()  # from and to the first launcher
        self.is_linked, self.is_leaving = True, False
        self.models, self.fetching, self.standing = {0}, [], Standing(None)
        self.record = self.record_sent = self.recall = None

    def actions(self):
        actions = (
            [self.read_orders] * bool(self.down) + [self.send_up] * bool(self.up) + [self.fetch] * bool(self.fetching)
        )
        for process in self.processes.values():
            actions += process.actions()
            if process.outbox:
                actions.append(lambda each=process: self.relay(each))
            if process.state == "killed":
                actions.append(lambda each=process: self.reap(each))
        for front_end in self.front_ends.values():
            if front_end.inbox:
                actions.append(front_end.read_inbox)
            if front_end.outbox:
                actions.append(lambda each=front_end: self.post(each.name, each.outbox.popleft()))
        return actions

    def post(self, sender, message):
        if self.is_linked:
            self.up.append((Address(self.node, sender), message))

    def send_up(self):
        for _ in range(self.world.random.randint(1, len(self.up))):
            self.world.post(*self.up.popleft())

    def share_record(self, record):
        if record is not self.record_sent:
            self.record_sent = record
            self.down.append((LAUNCHER, record))

    def unlink(self):
        """Its session has ended, and what was on its way is lost."""
        self.is_linked, self.record_sent, self.recall = False, None, None
        self.down.clear()
        self.up.clear()

    def read_orders(self):
        for _ in range(self.world.random.randint(1, len(self.down))):
            name, message = self.down.popleft()
            if name == LAUNCHER:
                self.obey(message)
            elif name in self.front_ends:
                self.front_ends[name].inbox += message
            elif name in self.processes:
                self.processes[name].inbox.append(message)

    def obey(self, order):
        match order:
            case Record():
                self.record = order
            case Standing():
                self.standing = order
                for front_end in self.front_ends.values():
                    front_end.inbox.append(order)
            case KeepModels():
                self.models &= {spec.number for spec in order.models}
                self.fetching = [spec.number for spec in order.models if spec.number not in self.models]
            case TakeCensus(epoch, suspect):
                self.post(
                    LAUNCHER,
                    Census(epoch, list(self.states.values()), list(self.front_ends), MEMORY, list(self.models)),
                )
                if not (self.recall and self.recall.epoch == epoch):
                    self.recall = Recall(epoch, suspect)
                    for front_end in self.front_ends.values():
                        front_end.inbox.append(self.recall)
            case StartReplica(plan, start, model):
                assert model in self.models, "a replica started before its host had the model"
                invariants.check_places(plan, self.processes.values())
                self.world.started[self.node, plan.name] = plan
                for rank in range(len(plan.devices)):
                    self.start(Worker(self.world, worker_name(plan.name, rank), plan, rank, model), start)
            case StartManager(name, start):
                self.start(Manager(self.world, name, self.node), start)
            case Kill(name) if name in self.processes and name not in self.world.unkillable:
                self.processes[name].state = "killed"

    def fetch(self):
        number, update = self.fetching.pop(), self.world.health.update
        is_new = update and update.id == number and update.state == FETCHING
        error = "it is not here" if is_new and self.world.fault("failed fetch", 0.05) else None
        self.models |= set() if error else {number}
        self.post(LAUNCHER, ModelFetched(number, error))

    def start(self, process, start):
        assert process.name not in self.processes, "a process started before its predecessor was reaped"
        self.processes[process.name], self.states[process.name] = process, ProcessState(process.name, start)

    def relay(self, process):
        message, state = process.outbox.popleft(), self.states[process.name]
        if isinstance(message, Loaded | Ready):
            told = {"loaded": message} if isinstance(message, Loaded) else {"is_attached": True}
            self.states[process.name] = replace(state, **told)
        self.post(process.name, message)

    def reap(self, process):
        del self.processes[process.name]  # What it had not yet sent is lost.
        if client := self.world.clients.get(self.world.job_of_lease.get(process.suspect)):
            client.alone_at_a_kill += 1
        self.note_death(Death(process.name, "died", [], process.suspect))

    def note_death(self, death):
        self.states[death.name] = replace(self.states.pop(death.name), death=death)
        self.post(LAUNCHER, death)

    def kill_front_end(self, name):
        self.front_ends[name].cut_clients()
        self.post(LAUNCHER, FrontEndGone(name))
        self.front_ends[name] = FrontEnd(self.world, name)
        self.front_ends[name].model = self.standing.model
        if self.recall:
            self.front_ends[name].inbox.append(self.recall)
