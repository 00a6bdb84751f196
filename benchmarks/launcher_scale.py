"""The launcher's cost for each token and each routing decision, from 8 to 512 workers.

A real launcher serves real HTTP streams. Its hosts, of 8 workers each, are stand-ins in this process: they join over
CURVE and speak the agents', cache managers' and workers' protocol, but compute nothing.
"""

import argparse
import itertools
import json
import os
import random
import secrets
import selectors
import socket
import threading
import time
from collections import deque

import psutil
import zmq
from common import MODEL, PADDOCK, Server, print_machine, wait_until

from cache_manager.keys import chain
from ipc.channel import frames, open_socket
from ipc.codec import decode, encode
from ipc.curve import secure_client, stretch
from ipc.kv import KVShape
from ipc.leases import Filled, KeyChanges, Open, Place, Progress, Report, Withdraw
from ipc.messages import Attach, Listening, Loaded, Manage, OpenPools, PeerSettings, Pools, Ready
from ipc.sampling import Sampling, Token
from ipc.version import VERSION
from launcher.control.routing.router import Router
from launcher.devices.inventory import Inventory
from launcher.host.report import HostReport, ProcessReport
from launcher.host.vitals import Vitals
from launcher.model.files import content_digest, prepare_model
from launcher.planning.plan import ReplicaPlan
from launcher.protocol.hosts import Beat, Join, Offer, Relayed, StartManager, Status, Welcome
from launcher.protocol.jobs import Job
from launcher.settings.config import Config
from launcher.settings.rules import resolve

WORKERS_PER_HOST, STREAMS_PER_WORKER, BLOCK = 8, 8, 64
STEADY_RATE, FLOOD_RATE = 4000, 40_000  # tokens a second
SHAPE = KVShape(1, 1, 0, 1, 1, "stand-in")


class StandInHost:
    def __init__(self, port, secret, files, content, steps):
        self.files, self.content, self.steps, self.sequences = files, content, steps, {}
        self.processes = []
        self.socket = open_socket(zmq.DEALER)
        secure_client(self.socket, secret)
        self.socket.connect(f"tcp://127.0.0.1:{port}")
        self.say(Join(VERSION))

    def say(self, message):
        self.socket.send(encode(message))

    def obey(self, message):
        match message:
            case Welcome():
                inventory = Inventory("cpu", [f"cpu:{i}" for i in range(WORKERS_PER_HOST)], list(range(64)), {}, {})
                peers, name = PeerSettings("zmq", "", "127.0.0.1", 0, b""), secrets.token_hex(4)
                self.say(Offer(name, name, None, inventory, 0, self.files.config, self.content, BLOCK, peers, ""))
            case Beat():
                self.say(Status(HostReport(self.processes, []), 1 << 40))
            case StartManager():
                self.say(Status(HostReport([], []), 1 << 40))
            case ReplicaPlan():
                self.processes.append(ProcessReport(f"{message.name}.0", 1, True, 0, 0, Vitals()))
                self.say(Relayed(f"{message.name}.0", Loaded(SHAPE, 0, "a stand-in")))
            case Relayed(name, inner):
                for answer in self.answer(name, inner):
                    self.say(Relayed(name, answer))
            case _:  # The launcher was not ready.
                time.sleep(0.05)
                self.say(Join(VERSION))

    def answer(self, name, message):
        match message:
            case Manage():
                yield Listening("", "")
            case OpenPools():
                yield Pools(message.replica, [SHAPE], [], message.attempt)
            case Attach():
                self.sequences[name] = {}
                self.steps.append((self, name))
                yield Ready()
            case Open():
                yield Filled(message.lease, [1], 0)
            case Place():
                self.sequences[name][message.lease] = len(message.tokens)
            case Withdraw():
                yield Report([Progress(message.lease, self.sequences[name].pop(message.lease) - 1, [], None, True)])

    def step(self, name):
        running = self.sequences[name]
        tokens = [
            Progress(lease, count, [], Token(random.randrange(1000, 9000)), False) for lease, count in running.items()
        ]
        self.say(Relayed(name, Report(tokens, 0.01)))
        for lease in running:
            running[lease] += 1
        return len(tokens)


class StandIns(threading.Thread):
    """The workers take turns, at one total rate whatever their number."""

    def __init__(self, count, rate, *arguments):
        super().__init__(daemon=True)
        self.steps, self.stepping, self.ended = deque(), False, False
        self.count, self.rate, self.arguments = count, rate, arguments

    def run(self):
        hosts = [StandInHost(*self.arguments, self.steps) for _ in range(self.count)]
        poller, due = zmq.Poller(), 0.0
        by_socket = {host.socket: host for host in hosts}
        for each in by_socket:
            poller.register(each, zmq.POLLIN)
        while not self.ended:
            for each, _ in poller.poll(1):
                for (data,) in frames(each):
                    by_socket[each].obey(decode(data))
            due = max(due, time.monotonic() - 0.1)
            now = time.monotonic()
            while self.stepping and due < now:
                self.steps.rotate()
                host, name = self.steps[0]
                due += max(host.step(name), 1) / self.rate
        for each in by_socket:
            each.close()


def read_streams(selector, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        for key, _ in selector.select(0.1):
            assert key.fileobj.recv(1 << 16), "a stream ended"


def totals(server):
    with server.request("/v1/cluster") as response:
        status = json.load(response)
    cpu_s = sum(psutil.Process(server.process.pid).cpu_times()[:2])
    return cpu_s, status["requests"]["generated_tokens"], status["time"]


def stream(workers, rate, files, content, seconds):
    """The launcher's CPU seconds for each token, all its upkeep included, and the tokens a second that it carried."""
    hosts, token = workers // WORKERS_PER_HOST, secrets.token_hex(16)
    os.environ["PADDOCK_CLUSTER_TOKEN"] = token
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    stand_ins = StandIns(hosts, rate, port, stretch(token), files, content)
    stand_ins.start()
    command = f"{PADDOCK} serve {MODEL} --port {{port}} --served-model-name peer --device cpu --device-ids none"
    command += f" --data-parallel-size {workers} --listen 127.0.0.1:{port} --nnodes {hosts + 1} --drain-timeout 0"
    with Server(f"{command} --host-timeout 60") as server, selectors.DefaultSelector() as selector:
        for i in range(workers * STREAMS_PER_WORKER):
            body = json.dumps({"prompt": [1000 + i] * 32, "max_tokens": 8000, "stream": True, "ignore_eos": True})
            client = socket.create_connection(("127.0.0.1", server.port))
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            client.sendall(f"{head}Content-Type: application/json\r\n\r\n{body}".encode())
            selector.register(client, selectors.EVENT_READ)
        placed = lambda: sum(len(host.sequences[name]) for host, name in stand_ins.steps)  # noqa: E731
        wait_until(lambda: placed() == workers * STREAMS_PER_WORKER)
        stand_ins.stepping = True
        read_streams(selector, 2)
        before = totals(server)
        read_streams(selector, seconds)
        cpu_s, tokens, wall_s = (now - then for now, then in zip(totals(server), before, strict=True))
        stand_ins.ended = True
        stand_ins.join()
        for key in list(selector.get_map().values()):
            key.fileobj.close()
    return cpu_s / tokens, tokens / wall_s


class Outbox(deque):
    def send(self, name, message):
        self.append(message)


def routing_cost(workers):
    """CPU seconds to choose a replica for a 512-token prompt, and place it. Every replica holds its first half."""
    outbox, rng = Outbox(), random.Random(0)
    router = Router(resolve(Config(model="none", device="cpu")), outbox)
    shared, open_jobs, spent = [1] * 256, deque(), 0.0
    for i in range(workers):
        router.add(ReplicaPlan(f"mixed-{i}", "mixed", ["cpu:0"], [[0]], f"host-{i // WORKERS_PER_HOST}"))
        router.set_ready(f"mixed-{i}", True)
    for i in itertools.count(-workers * STREAMS_PER_WORKER):
        if i == 4000:
            return spent / i
        job = Job(shared + rng.choices(range(9), k=256), Sampling(), 10, [])
        began = time.thread_time()
        open_jobs.append(router.submit(job, lambda _: None))
        opened = outbox[-1]
        router.handle("cache", Filled(opened.lease, [1], 256))
        spent += (time.thread_time() - began) * (i >= 0)
        router.handle("cache", KeyChanges(opened.replica, list(chain(opened.root, job.prompt, BLOCK)), []))
        outbox.clear()
        if i >= 0:
            router.cancel(open_jobs.popleft())
            for withdrawn in [each for each in outbox if isinstance(each, Withdraw)]:
                router.handle("mixed-0", Report([Progress(withdrawn.lease, 256, [], None, True)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--seconds", type=float, default=8)
    arguments = parser.parse_args()
    print_machine()
    files = prepare_model(resolve(Config(model=MODEL, device="cpu")))
    content, first = content_digest(files), None
    for workers in arguments.workers:
        costs = stream(workers, STEADY_RATE, files, content, arguments.seconds)[0], routing_cost(workers)
        first = first or costs
        print(
            f"{workers:4} workers: {costs[0] * 1e6:.0f} us a token ({costs[0] / first[0]:.2f}x); "
            f"{costs[1] * 1e6:.0f} us a routing decision ({costs[1] / first[1]:.2f}x)",
            flush=True,
        )
    cost, carried = stream(64, FLOOD_RATE, files, content, arguments.seconds)
    print(f"offered up to {FLOOD_RATE} tokens/s, it carries {carried:.0f}, on {cost * carried:.0%} of a core")


if __name__ == "__main__":
    main()
