"""Drives the real supervisor, router and watchdog through seeded faults, then heals and demands convergence.

python -m tests.simulation.world FIRST_SEED LAST_SEED
"""

import logging
import random
import sys
from collections import Counter

from launcher.control.supervision.units import Death, Phase

from ipc.messages import Manage
from ipc.sampling import Sampling
from launcher.control.capacity import Capacity
from launcher.control.routing.router import Router
from launcher.control.supervision.supervisor import Supervisor
from launcher.devices.inventory import Inventory
from launcher.host.watchdog import Signs, Watchdog
from launcher.planning.plan import HostSpec, worker_name
from launcher.protocol.jobs import Failure, Job
from launcher.settings.config import Config, roles
from launcher.settings.rules import resolve
from tests.simulation import invariants
from tests.simulation.processes import BLOCK_SIZE, CRASH_TOKEN, NAN_TOKEN, SHAPE, Manager, Worker, next_token

FAULTY_EVENTS = 1500
HEALING_EVENTS = 60_000
TICK_S = 0.25
MAX_LEN = 40
BAD_LOGITS = "its replica gives only NaN"
SITE = HostSpec(Inventory("cpu", [f"cpu:{index}" for index in range(12)], [0, 1, 2, 3], {}, {}))


class Client:
    def __init__(self, job):
        self.job, self.tokens, self.done = job, list(job.prompt), False
        self.alone_at_a_kill = 0

    def deliver(self, event):
        assert not self.done, "an event was delivered after the last"
        if isinstance(event, Failure):
            # Two kills in steps that a request had to itself are, by design, its own doing.
            is_own = {CRASH_TOKEN, NAN_TOKEN} & set(self.job.prompt) or self.alone_at_a_kill >= 2
            assert is_own or BAD_LOGITS in event.reason or "No replica has been ready" in event.reason, event
            self.done = True
            return
        self.tokens.append(event.token.id)
        assert event.token.id == next_token(self.tokens[:-1]), "a token was lost, changed or delivered twice"
        self.done = event.finish_reason is not None
        is_last = (
            event.token.id in self.job.end_tokens or len(self.tokens) == len(self.job.prompt) + self.job.max_tokens
        )
        assert self.done == is_last, "a token was lost, changed or delivered twice"


class World:
    def __init__(self, seed, drafts=False):
        self.drafts = drafts
        self.random = rng = random.Random(seed)
        split = {"prefill": rng.randint(1, 2), "decode": rng.randint(1, 2)}
        config = Config(
            model="simulated",
            **rng.choice([split, {"data_parallel_size": rng.randint(1, 3)}]),
            tensor_parallel_size=rng.choice([1, 1, 2]),
            min_remote_prefill_tokens=rng.choice([0, 6]),
            max_num_seqs=rng.choice([1, 3, 8]),
            max_num_batched_tokens=rng.choice([3, 16]),
            enable_prefix_caching=rng.random() < 0.85,
            startup_timeout=60,
        )
        self.config = resolve(config).model_copy(update={"block_size": BLOCK_SIZE})
        sizes = rng.choice([MAX_LEN // BLOCK_SIZE, 16, 60]), rng.choice([0, 3, 40]), rng.choice([None, "file"])
        self.device_blocks = sizes[0]
        self.router = Router(self.config, self)
        self.supervisor = Supervisor(
            self.config,
            self,
            self.router,
            lambda _, loaded: {role: Manage(role, BLOCK_SIZE, [SHAPE], *sizes, "", b"") for role, _ in loaded},
        )
        self.watchdog = Watchdog(2.0)
        self.now, self.faulty, self.fault_rate = 0.0, False, rng.choice([0.2, 1, 3])
        self.processes, self.clients, self.store, self.seen = {}, {}, {}, Counter()
        self.started = {}  # the latest plan, by host and replica
        self.broken = {}  # how every step of a replica fails, by name
        self.full = set()  # the replicas whose pools find no room
        self.faults = Counter()  # that were a unit's own, and no request's
        self.given_up = set()
        self.unjudged_poison = 0  # that was failed with all other requests, when no replica had been ready for too long
        self.prefixes = [rng.choices(range(5), k=24) for _ in range(3)]
        self.nodes = rng.choice([[], [], ["b"], ["b", "c"]])  # the hosts that may come and go
        self.capacity = Capacity(self.config, self.supervisor, self.router)
        self.capacity.sites = dict.fromkeys(["", *self.nodes], SITE)
        self.capacity.scale({}, self.now)

    # The host, as the supervisor and the router see it

    def start_replica(self, plan):
        invariants.check_places(plan, self.processes.values())
        self.started[plan.node, plan.name] = plan
        for rank in range(len(plan.devices)):
            name = worker_name(plan.name, rank)
            assert name not in self.processes, "a worker started before its predecessor was reaped"
            self.processes[name] = Worker(self, name, plan, rank)

    def start_manager(self, name, node):
        self.processes[name] = Manager(self, name, node)

    def send(self, name, message):
        if name in self.processes:
            self.processes[name].inbox.append(message)

    def kill(self, name):
        self.processes[name].state = "killed"

    # Events

    def fault(self, name, chance):
        happens = self.faulty and self.random.random() < chance * self.fault_rate
        self.seen[name] += happens
        return happens

    def has_room(self, replica):
        if self.fault("full card", 0.02):
            self.full.add(replica)
        fails = replica in self.full or self.fault("failed allocation", 0.1)
        self.faults[replica] += fails
        return not fails

    def harm(self, process, state):
        process.state = state
        self.faults[process.plan.name if isinstance(process, Worker) else process.name] += 1

    def change_host(self, node):
        if node not in self.capacity.sites.keys() | self.capacity.leaving:
            self.capacity.join(node, SITE, 0, self.now)
        elif self.fault("leave", 0.4):
            self.capacity.leaving.add(node)
        else:
            self.switch_off(node)
            self.capacity.lose(node, "cut off", self.now)

    def switch_off(self, node):
        self.processes = {name: each for name, each in self.processes.items() if each.node != node}

    def submit(self):
        rng = self.random
        prompt = rng.choice(self.prefixes)[: rng.randint(1, 24)] + rng.choices(range(5), k=rng.choice([0, 0, 5]))
        prompt += [CRASH_TOKEN] * self.fault("poison", 0.01) + [NAN_TOKEN] * self.fault("nan", 0.02)
        client = Client(Job(prompt, Sampling(), rng.randint(1, MAX_LEN - len(prompt)), rng.choice([[], [], [0]])))
        self.clients[self.router.submit(client.job, client.deliver)] = client

    def reap(self, process):
        del self.processes[process.name]  # What it had not yet sent is lost.
        if lease := self.router._leases.by_id.get(process.suspect):
            self.clients[lease.journal.id].alone_at_a_kill += 1
        self.supervisor.on_death(Death(process.name, "died", [], process.suspect), self.now)

    def tick(self):
        self.now += TICK_S
        for process in self.processes.values():
            process.work += process.state != "hung"
            if isinstance(process, Manager) and process.ledger and process.state == "running":
                process.stuck = {each: odds for each, odds in process.stuck.items() if self.random.random() >= odds}
                process.settle()
        teams = [
            {each: Signs(each.work, 0, each.excused, 0.0) for each in map(self.processes.get, sorted(unit.alive))}
            for unit in self.supervisor.units
        ]
        blamed = self.watchdog.check(teams, TICK_S)
        assert all(process.state == "hung" for process in blamed), "a healthy process was blamed"
        for process in blamed:
            self.supervisor.on_death(Death(process.name, "hung", [], process.suspect, reaped=False), self.now)
        for node in self.capacity.retire_hosts(self.now):
            self.switch_off(node)
        self.supervisor.reconcile(self.now)
        self.unjudged_poison += self.count_poison()
        self.router.tick(self.now)
        self.unjudged_poison -= self.count_poison()

    def count_poison(self):
        return sum(CRASH_TOKEN in journal.job.prompt for journal in self.router.journals.values())

    def disturb(self):
        rng, supervisor = self.random, self.supervisor
        running = [each for each in self.processes.values() if each.state == "running"]
        if len(self.router.journals) < 12 and rng.random() < 0.06:
            self.submit()
        elif self.router.journals and self.fault("abort", 0.005):
            job_id = rng.choice(list(self.router.journals))
            self.clients[job_id].done = True
            self.router.cancel(job_id)
        elif running and self.fault("crash", 0.003):
            self.harm(rng.choice(running), "killed")
        elif running and self.fault("hang", 0.0005):
            self.harm(rng.choice(running), "hung")
        elif self.capacity.plans and self.fault("broken runner", 0.0002):
            self.broken[rng.choice(self.capacity.plans).name] = rng.choice(["raises", "raises", BAD_LOGITS])
        elif self.nodes and self.fault("host", 0.002):
            self.change_host(rng.choice(self.nodes))
        elif self.capacity.plans and self.fault("restart", 0.001):
            supervisor.replace(rng.choice(self.capacity.plans).name)
        elif all(replica.wanted for replica in supervisor.replicas.values()) and self.fault("scale", 0.001):
            self.capacity.scale({role: rng.randint(1, 3) for role in roles(self.config)}, self.now)

    def advance(self):
        """One event, of any that could come next: so every message can be late."""
        actions = []
        for process in self.processes.values():
            actions += process.actions()
            if process.outbox:
                actions.append(lambda each=process: self.supervisor.handle(each.name, each.outbox.popleft(), self.now))
            if process.state == "killed":
                actions.append(lambda each=process: self.reap(each))
        (self.random.choice(actions) if actions and self.random.random() > 0.03 else self.tick)()
        invariants.check(list(self.processes.values()))
        self.check_given_up()

    def check_given_up(self):
        """Only faults of its own end a unit, and poison that has not been convicted and refunded."""
        given_up = {unit for unit in self.supervisor.units if unit.phase is Phase.GIVEN_UP}
        for unit in given_up - self.given_up:
            self.seen["given up"] += 1
            pending = self.count_poison() + self.unjudged_poison
            has_spent = self.faults[unit.name] + pending > self.config.max_restarts
            assert has_spent or unit.alive or getattr(unit, "manager", None) in given_up, "a healthy unit was given up"
        self.given_up = given_up
        assert not self.supervisor.fatal or given_up >= set(self.supervisor.replicas.values()), self.supervisor.fatal

    def is_at_rest(self):
        quiet = all(each.state == "running" and not (each.actions() or each.outbox) for each in self.processes.values())
        ledgers = [each.ledger for each in self.processes.values() if isinstance(each, Manager)]
        settled = quiet and self.supervisor.all_ready and not (self.supervisor.is_changing or self.capacity.leaving)
        return settled and not self.router.journals and not any(ledger.moves for ledger in ledgers)

    def run(self):
        while not self.supervisor.has_served:
            self.advance()
        self.faulty = True
        for _ in range(FAULTY_EVENTS):
            if self.supervisor.fatal:
                break
            self.disturb()
            self.advance()
        self.faulty, self.broken, self.full = False, {}, set()
        if self.capacity.missing or self.capacity.leaving:
            self.capacity.join("fresh", SITE, 0, self.now)
        for _ in range(HEALING_EVENTS):
            if self.supervisor.fatal:
                self.seen["no replica left"] += 1
                return
            if self.is_at_rest():
                break
            for replica in self.supervisor.replicas.values():
                if replica.wanted and self.given_up & {replica, replica.manager}:
                    self.supervisor.replace(replica.name)
            self.advance()
        assert self.is_at_rest() and all(client.done for client in self.clients.values()), "a request never finished"
        for process in self.processes.values():
            assert not (isinstance(process, Manager) and process.ledger.leases), "a lease leaked"


def simulate(seeds, drafts=False):
    """Returns how often each kind of fault and copy happened."""
    seen = Counter()
    logging.disable()
    try:
        for seed in seeds:
            world = World(seed, drafts)
            try:
                world.run()
            except Exception as error:
                raise AssertionError(f"seed {seed}: {error!r}") from error
            seen += world.seen
    finally:
        logging.disable(logging.NOTSET)
    return seen


if __name__ == "__main__":
    print(dict(simulate(range(int(sys.argv[1]), int(sys.argv[2]) + 1), drafts="drafts" in sys.argv)))
