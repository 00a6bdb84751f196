"""Drives the real controller, journals and watchdog through seeded faults, then heals and demands convergence.

python -m tests.simulation.world FIRST_SEED LAST_SEED
"""

import itertools
import random
import sys
from collections import Counter, deque
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from ipc.sampling import Sampling
from launcher.control.autoscale import autoscaler, demand
from launcher.control.controller import Controller
from launcher.control.units import Phase
from launcher.host.watchdog import Signs, Watchdog
from launcher.protocol.control import (
    Death,
    Drain,
    Expel,
    Govern,
    Health,
    HostLeaving,
    HostLost,
    Record,
    Restart,
    Scale,
    Tick,
    Undrain,
    Vacated,
)
from launcher.protocol.events import Event, Figures, Poll
from launcher.protocol.front_ends import Standing
from launcher.protocol.jobs import Accepted, Failure, Job
from launcher.protocol.mail import Address
from launcher.protocol.models import BeginUpdate
from launcher.protocol.names import FIRST_LAUNCHER, LAUNCHER
from launcher.protocol.tenants import Tenant
from launcher.settings.config import Config, roles
from launcher.settings.rules import resolve
from tests.decisions import model_of
from tests.simulation import invariants
from tests.simulation.hosts import Host
from tests.simulation.processes import BLOCK_SIZE, CRASH_TOKEN, NAN_TOKEN, Manager, Worker, next_token

FAULTY_EVENTS = 2500
HEALING_EVENTS = 60_000
TICK_S = 0.25
MAX_LEN = 40
BAD_LOGITS = "its replica gives only NaN"
FIRST = Address("", FIRST_LAUNCHER)
TENANTS = [Tenant("a", 1.0, None, False, True), Tenant("b", 3.0, has_rivals=True), Tenant("c", 0.5, 2, True, True)]


class Client:
    def __init__(self, job):
        self.job, self.tokens, self.done = job, list(job.prompt), False
        self.alone_at_a_kill = 0
        self.refusal = None
        self.was_cut_off = False  # with its front end's host, for long enough that an update may have ended

    def deliver(self, _index, event):
        assert not self.done, "an event was delivered after the last"
        if isinstance(event, Accepted):
            return
        if isinstance(event, Failure) and event.status == 429:
            assert self.tokens == self.job.prompt, "a request was turned away after it had begun"
            self.done, self.refusal = True, event.code
            return
        if isinstance(event, Failure):
            # Two kills in steps that a request had to itself are, by design, its own doing.
            is_own = {CRASH_TOKEN, NAN_TOKEN} & set(self.job.prompt) or self.alone_at_a_kill >= 2
            assert (
                is_own
                or BAD_LOGITS in event.reason
                or "No replica has been ready" in event.reason
                or self.may_lose_model(event)
            ), event
            self.done = True
            return
        self.tokens.append(event.token.id)
        assert event.token.id == next_token(self.tokens[:-1], self.job.model), (
            "a token was lost, changed or delivered twice"
        )
        self.done = event.finish_reason is not None
        is_last = (
            event.token.id in self.job.end_tokens or len(self.tokens) == len(self.job.prompt) + self.job.max_tokens
        )
        assert self.done == is_last, "a token was lost, changed or delivered twice"


class World:
    """It plays the first launcher. `settings` take the place of those that the seed chooses."""

    def __init__(self, seed, drafts=False, nodes=None, **settings):
        self.drafts = drafts
        self.random = rng = random.Random(seed)
        split = {"prefill": rng.randint(1, 2), "decode": rng.randint(1, 2)}
        layout = rng.choice([split, {"data_parallel_size": rng.randint(1, 3)}])
        chosen = {
            **({} if settings.keys() & {"prefill", "data_parallel_size"} else layout),
            "tensor_parallel_size": rng.choice([1, 1, 2]),
            "min_remote_prefill_tokens": rng.choice([0, 6]),
            "max_num_seqs": rng.choice([1, 3, 8]),
            "max_num_batched_tokens": rng.choice([3, 16]),
            "enable_prefix_caching": rng.random() < 0.85,
            "num_gpu_blocks_override": rng.choice([MAX_LEN // BLOCK_SIZE, 16, 60]),
            "num_cpu_blocks": rng.choice([0, 3, 40]),
        }
        if not settings and "prefill" in layout and seed % 2:
            chosen |= {"autoscale": True, "prefill": 2, "decode": 2}
        config = Config(model="simulated", device="cpu", startup_timeout=60, max_model_len=MAX_LEN, **chosen | settings)
        unchecked = {"block_size": BLOCK_SIZE, "kvcache_storage_backend": rng.choice([None, "file"])}
        self.config = resolve(config).model_copy(update=unchecked)
        self.watchdog, self.ids = Watchdog(2.0), itertools.count(1)
        self.now, self.faulty, self.fault_rate = 0.0, False, rng.choice([0.2, 1, 3])
        self.clients, self.store, self.seen = {}, {}, Counter()
        self.counts = Counter()  # that controllers have reported, over all replicas
        self.peers, self.job_of_lease = {}, {}
        self.computed = Counter()  # tokens, by job
        self.started = {}  # the latest plan, by host and replica
        self.broken = {}  # how every step of a replica fails, by name
        self.full = set()  # the replicas whose pools find no room
        self.unkillable = set()
        self.step_s = {"prefill": 10.0}  # what each role's workers say that a step took
        self.faults = Counter()  # that were a unit's own, and no request's
        self.given_up = set()
        self.unjudged_poison = 0  # whose deaths can no longer be refunded
        self.prefixes = [rng.choices(range(5), k=24) for _ in range(3)]
        self.nodes = rng.choice([[], [], ["b"], ["b", "c"]]) if nodes is None else nodes  # They may come and go.
        self.hosts = {node: Host(self, node) for node in ["", *self.nodes]}
        self.record = self.health = self.controller = None
        self.served_version = 0  # of the first record of a cluster that had served
        self.inbox = deque()  # the controller's
        self.away_until = 0.0  # Until then the controller hangs, or there is none.
        self.tenants = rng.choice([[Tenant()], TENANTS, TENANTS])
        self.start_controller()

    @property
    def state(self):
        return self.controller.state

    @property
    def linked(self):
        return [host for host in self.hosts.values() if host.is_linked]

    @property
    def processes(self):
        return {name: process for host in self.linked for name, process in host.processes.items()}

    # The first launcher

    def start_controller(self):
        self.inbox.clear()
        for process in self.processes.values():
            if isinstance(process, Worker) and self.fault("long step", 0.15):  # It answers the survey late.
                process.busy_until = self.now + 1.5
        task = Govern(next(self.ids), self.now, {}, model_of(self.config), [h.offer for h in self.linked], self.record)
        self.controller = Controller(task, self.config, SimpleNamespace(suspect=0))
        self.turns = invariants.Turns(self.controller._placement, self.seen)
        self.inbox += [(FIRST, HostLeaving(host.node)) for host in self.linked if host.is_leaving]
        self.is_controller_doomed = False

    def kill_controller(self, away_s=0.0):
        """Its successor starts after this long, which is as if it had hung."""
        self.away_until, self.is_controller_doomed = self.now + away_s, True
        self.unjudged_poison += 2 * self.count_poison()  # The next one knows of no charge, and of no death meanwhile.

    def post(self, sender, message):
        self.inbox.append((sender, message))

    def run_controller(self):
        events = [self.inbox.popleft() for _ in range(self.random.randint(1, len(self.inbox)))]
        poison = self.count_poison()
        effects = self.controller.handle(events)
        invariants.check_shares(self.state)
        is_recovering = self.state.is_recovering or self.state.parked
        if self.fault(
            "controller killed in recovery" if is_recovering else "controller killed", 0.02 if is_recovering else 0.003
        ):
            self.unjudged_poison += 2 * poison
            self.kill_controller(self.random.choice([0, 0, 0.5, 4]))  # It had decided, but had not yet said so.
            return
        self.check_given_up()
        for to, message in effects:
            if to == FIRST:
                self.hear(message)
            elif (host := self.hosts.get(to.node)) and host.is_linked:
                if to.name == LAUNCHER:
                    host.share_record(self.record)
                host.down.append((to.name, message))
                if isinstance(message, list) and "No replica has been ready" in repr(message):
                    self.unjudged_poison += poison

    def hear(self, message):
        match message:
            case Record():
                self.record = message
            case Health():
                self.health = message
                self.seen[f"update {message.update and message.update.state}"] += 1
                for host in self.linked:
                    host.down.append((LAUNCHER, Standing(None, model=message.model.number)))
                self.served_version = self.served_version or (message.has_served and self.record.version)
            case Event(kind="autoscaled"):
                self.seen["autoscaled"] += 1
            case Figures():
                for counts in message.counts.get("replica", {}).values():
                    self.counts.update(counts)
            case Vacated(node) if node in self.hosts and self.hosts[node].is_leaving:
                self.lose(self.hosts[node], for_good=True)
            case Expel():
                raise AssertionError(message)

    def lose(self, host, *, for_good):
        host.unlink()
        self.post(FIRST, HostLost(host.node, "was lost"))
        if for_good:
            self.switch_off(host)

    def switch_off(self, host):
        del self.hosts[host.node]
        for front_end in host.front_ends.values():
            front_end.cut_clients()

    def join(self, node):
        host = self.hosts[node] = self.hosts.get(node) or Host(self, node)
        self.seen["host back with its processes"] += bool(host.processes)
        host.is_linked, host.is_leaving = True, False
        for front_end in host.front_ends.values():
            for client in front_end.clients:
                client.was_cut_off = True
        host.down.append((LAUNCHER, Standing(None, model=self.health.model.number)))
        self.post(FIRST, host.offer)

    def replace_first_host(self):
        """The other hosts join the new one, which takes the newest of their records."""
        others = [host for host in self.linked if host.node]
        newest = max((host.record for host in others if host.record), key=lambda each: each.version, default=None)
        if newest and newest.version >= self.served_version:
            self.seen["first host replaced"] += 1
            self.switch_off(self.hosts[""])
            self.hosts[""], self.record = Host(self, ""), newest
            for host in others:
                host.unlink()
                host.is_linked = True
            self.kill_controller(self.random.choice([0, 3]))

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
        host = self.hosts.get(node)
        if not (host and host.is_linked):
            self.join(node)
        elif self.fault("leave", 0.3):
            host.is_leaving = True
            self.post(FIRST, HostLeaving(node))
        elif self.fault("first host", 0.3):
            self.replace_first_host()
        else:
            self.lose(host, for_good=self.random.random() < 0.5)

    def submit(self, prompt, max_tokens=3, end_tokens=(), front_end=None, **terms):
        return self.submit_choices(1, prompt, max_tokens, end_tokens, front_end, **terms)[0]

    def submit_choices(self, n, prompt, max_tokens=3, end_tokens=(), front_end=None, **terms):
        """`terms` are more fields of its job, such as the tenant. Each choice has a client of its own."""
        front_end = front_end or self.hosts[""].front_ends["frontend-0"]
        job = replace(Job(prompt, Sampling(), max_tokens, list(end_tokens), model=front_end.model), **terms)
        job = replace(job, cache_salt=job.tenant.salt(""))
        clients, is_accepted = [Client(job.for_choice(choice)) for choice in range(n)], False

        def deliver(index, event):
            nonlocal is_accepted
            if isinstance(event, Failure) and event.status == 429:
                assert not is_accepted or event.code == "queue_timeout", "an accepted request was turned away"
                self.seen["refused"] += 1
            is_accepted |= isinstance(event, Accepted)
            for client in [clients[index]] if is_accepted else [each for each in clients if not each.done]:
                client.deliver(index, event)

        def begin():
            job_ids = front_end.journals.submit([each.job for each in clients], deliver, was_accepted=is_accepted)
            for client, job_id in zip(clients, job_ids, strict=True):
                self.clients[job_id], client.id = client, job_id

        def begin_again():
            has_begun = any(each.done or each.tokens != prompt for each in clients)
            if not has_begun and clients[0].job.model != front_end.model:
                self.seen["prepared again"] += 1
                for each in clients:
                    front_end.journals.cancel(each.id)
                    each.job = replace(each.job, model=front_end.model)
                self.unjudged_poison += 2 * (CRASH_TOKEN in prompt)
                begin()

        def may_lose_model(failure):
            return "has no replica left" in failure.reason and (self.seen["given up"] or clients[0].was_cut_off)

        for client in clients:
            client.front_end, client.choices = front_end, clients
            client.begin_again, client.may_lose_model = begin_again, may_lose_model
        begin()
        front_end.clients += clients
        return clients

    def cancel(self, client):
        """Until it has a token, a choice ends only with its whole request."""
        for each in client.choices if client.tokens == client.job.prompt else [client]:
            each.done = True
            each.front_end.journals.cancel(each.id)

    def ask(self, kind, argument):
        front_end, change = self.hosts[""].front_ends["frontend-0"], kind(next(self.ids), argument)
        front_end.changes[change.id] = change
        front_end.outbox.append(change)

    def update(self):
        """Returns the new model's number."""
        spec = model_of(self.config, next(self.ids), self.health.model.serial + 1)
        self.post(FIRST, BeginUpdate(spec))
        return spec.number

    def submit_any(self):
        rng = self.random
        prompt = rng.choice(self.prefixes)[: rng.randint(1, 24)] + rng.choices(range(5), k=rng.choice([0, 0, 5]))
        prompt += [CRASH_TOKEN] * self.fault("poison", 0.01) + [NAN_TOKEN] * self.fault("nan", 0.02)
        front_end = rng.choice([each for host in self.hosts.values() for each in host.front_ends.values()])
        n = 1 if {CRASH_TOKEN, NAN_TOKEN} & set(prompt) else rng.choice([1, 1, 1, 1, 4])
        terms = {"tenant": rng.choice(self.tenants), "priority": rng.choice([0, 0, 0, -1, 1])}
        self.submit_choices(
            n, prompt, rng.randint(1, MAX_LEN - len(prompt)), rng.choice([[], [], [0]]), front_end, **terms
        )

    def tick(self):
        self.now += TICK_S
        teams = {}
        for host in self.hosts.values():
            for process in host.processes.values():
                process.work += process.state != "hung"
                if isinstance(process, Manager) and process.ledger and process.state == "running":
                    process.stuck = {each: odds for each, odds in process.stuck.items() if self.random.random() >= odds}
                    process.settle()
                signs = Signs(process.work, 0, process.excused, 0.0)
                teams.setdefault((host, process.name.partition(".")[0]), {})[process] = signs
            if host.is_linked and self.record and self.random.random() < 0.5:
                host.share_record(self.record)
        for process in self.watchdog.check(list(teams.values()), TICK_S):
            assert process.state == "hung", "a healthy process was blamed"
            host, process.excused = self.hosts[process.node], True
            host.note_death(Death(process.name, "hung", [], process.suspect, reaped=False, is_hang=True))
            process.state = "hung" if process.name in self.unkillable else "killed"
        self.post(FIRST, Tick(self.now))
        if self.now % (1 if self.config.autoscale else 4) == 0:
            self.post(FIRST, Poll(1))

    def count_poison(self):
        return sum(CRASH_TOKEN in journal.job.prompt for journal in self.state.journals.values())

    def disturb(self):
        rng, plans = self.random, self.state.plans
        running = [each for each in self.processes.values() if each.state == "running"]
        waiting = [client for client in self.clients.values() if not client.done]
        if len(waiting) < 12 and rng.random() < 0.04:
            self.submit_any()
        elif waiting and self.fault("abort", 0.003):
            self.cancel(rng.choice(waiting))
        elif running and self.fault("crash", 0.002):
            self.harm(rng.choice(running), "killed")
        elif running and self.fault("hang", 0.0003):
            self.harm(rng.choice(running), "hung")
        elif self.fault("front end killed", 0.001):
            host = rng.choice(list(self.hosts.values()))
            host.kill_front_end(rng.choice(list(host.front_ends)))
        elif plans and self.fault("broken runner", 0.0001):
            self.broken[rng.choice(plans).name] = rng.choice(["raises", "raises", BAD_LOGITS])
        elif self.nodes and self.fault("host", 0.0015):
            self.change_host(rng.choice(self.nodes))
        elif plans and self.fault("restart", 0.0006):
            self.ask(Restart, rng.choice(plans).name)
        elif not (self.is_controller_doomed or self.state.is_updating) and self.fault("update", 0.0006):
            number = self.update()
            if self.fault("broken model", 0.2):
                self.broken[number] = rng.choice(["raises", BAD_LOGITS])
        elif plans and self.fault("drain", 0.0003):
            self.ask(Drain, rng.choice([*self.hosts, *(plan.name for plan in plans)]))
        elif self.state.drained and self.fault("undrain", 0.001):
            self.ask(Undrain, rng.choice(list(self.state.drained)))
        elif self.config.autoscale and self.fault("shift of load", 0.004):
            self.step_s = {rng.choice(list(roles(self.config))): 10.0}
        elif self.fault("scale", 0.0006):
            self.ask(Scale, {role: rng.randint(1, 3) for role in roles(self.config)})

    def actions(self):
        actions = [action for host in self.hosts.values() for action in host.actions()]
        if self.now >= self.away_until:
            if self.is_controller_doomed:
                actions.append(self.start_controller)
            elif self.inbox:
                actions += [self.run_controller] * 2
        return actions

    def advance(self):
        """One event, of any that could come next."""
        actions, self.touched = self.actions(), None
        (self.random.choice(actions) if actions and self.random.random() > 0.015 else self.tick)()
        if self.touched and (host := self.hosts.get(self.touched.node)):
            invariants.check(self.touched, host.processes.values())

    def check_given_up(self):
        """Only faults of its own end a unit, and poison that has not been convicted and refunded."""
        given_up = {unit.name: unit for unit in self.state.units if unit.phase is Phase.GIVEN_UP}
        for unit in map(given_up.get, given_up.keys() - self.given_up):
            self.seen["given up"] += 1
            pending = self.count_poison() + self.unjudged_poison
            has_spent = self.faults[unit.name] + pending > self.config.max_restarts
            has_no_manager = hasattr(unit, "manager") and unit.manager.name in given_up
            assert has_spent or unit.alive or has_no_manager, "a healthy unit was given up"
        self.given_up = set(given_up)
        assert not self.state.fatal or self.given_up >= self.state.replicas.keys(), self.state.fatal

    def is_at_rest(self):
        state, processes = self.state, self.processes.values()
        if self.is_controller_doomed or self.actions() or any(each.state != "running" for each in processes):
            return False
        has_orphans = any(replica.orphans for replica in state.replicas.values())
        is_busy = (
            state.is_changing or state.leaving or state.changes or state.journals or has_orphans or state.is_updating
        )
        has_moves = any(isinstance(each, Manager) and each.ledger and each.ledger.moves for each in processes)
        is_whole = state.all_ready and all(host.is_surveyed for host in state.hosts.values())
        return is_whole and not (is_busy or has_moves)

    def start(self):
        while not (self.health and self.health.has_served):
            self.advance()
        return self

    def run(self):
        self.start()
        self.faulty = True
        for _ in range(FAULTY_EVENTS):
            if self.health.fatal:
                break
            self.disturb()
            self.advance()
        self.faulty, self.broken, self.full = False, {}, set()
        for node in [*(node for node, host in self.hosts.items() if not host.is_linked), *["fresh"] * bool(self.nodes)]:
            self.join(node)
        for _ in range(HEALING_EVENTS):
            if self.health.fatal:
                self.seen["no replica left"] += 1
                return
            if self.is_at_rest():
                break
            self.revive()
            self.advance()
        assert self.is_at_rest() and all(client.done for client in self.clients.values()), "a request never finished"
        assert not (self.state.queue.shares or self.state.queue.deadlines or self.state.undecided), "a share leaked"
        assert self.processes.keys() == {name for unit in self.state.units for name in unit.processes}, "a stray lives"
        assert len(self.state.models) == 1, "a model was never forgotten"
        for host in self.hosts.values():
            assert not any(each.journals or each.changes for each in host.front_ends.values()), (
                "a front end still waits"
            )
        for process in self.processes.values():
            assert not (isinstance(process, Manager) and process.ledger.leases), "a lease leaked"

    def revive(self):
        if not self.hosts[""].front_ends["frontend-0"].changes:
            for device in list(self.state.drained)[:1]:
                self.ask(Undrain, device)
            for replica in self.state.replicas.values():
                if replica.wanted and self.given_up & {replica.name, replica.manager.name}:
                    self.ask(Restart, replica.name)


# A seed lasts for seconds and has few requests, so the autoscaler is made hasty.
@patch.multiple(autoscaler, _ENOUGH_EVIDENCE=0, _LEAST_COST_S=0)
@patch.multiple(demand, _FIRST_LOOK_S=0, _MEMORY_S=2)
def simulate(seeds, drafts=False):
    """Returns how often each kind of fault and copy happened."""
    seen = Counter()
    for seed in seeds:
        world = World(seed, drafts)
        try:
            world.run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
        seen += world.seen
    return seen


if __name__ == "__main__":
    print(dict(simulate(range(int(sys.argv[1]), int(sys.argv[2]) + 1), drafts="drafts" in sys.argv)))
