"""What the controller, a front end and the first launcher spend on each streamed token, from 8 to 512 workers.

A real first host serves real HTTP streams. Its other hosts, of 8 workers each, are stand-ins in this process: they join
over CURVE and speak the launchers', cache managers' and workers' protocol, but compute nothing.
"""

import json
import os
import random
import resource
import secrets
import selectors
import socket
import threading
import time
from collections import deque

import psutil
import zmq
from common import make_parser, serve, spread, start, wait_until

from ipc.channel import frames, open_socket
from ipc.codec import decode, encode
from ipc.curve import secure_client, stretch
from ipc.kv import KVShape
from ipc.leases import Filled, Open, Place, Progress, Released, Report, Survey, Withdraw
from ipc.messages import Attach, Listening, Loaded, OpenPools, PeerSettings, Pools, Ready
from ipc.version import VERSION
from launcher.devices.inventory import Inventory
from launcher.model.files import content_digest, prepare_model
from launcher.protocol.control import Census, FreeMemory, StartReplica, TakeCensus
from launcher.protocol.hosts import Beat, Dismiss, HostReport, Join, Mail, Offer, Vitals, Welcome
from launcher.protocol.jobs import MAX_OPEN_JOBS
from launcher.protocol.mail import Envelope
from launcher.protocol.names import CONTROLLER, LAUNCHER
from launcher.settings.config import Config
from launcher.settings.rules import resolve

WORKERS_PER_HOST, SEQUENCES, BLOCK = 8, 32, 64
CLOCK_TICK_S = 1 / os.sysconf("SC_CLK_TCK")  # the least CPU time that can be read
SHAPE = KVShape(1, 1, 0, 1, 1, "stand-in")


class StandInHost:
    def __init__(self, port, secret, files, content, steps):
        self.files, self.content, self.steps, self.sequences = files, content, steps, {}
        self.socket = open_socket(zmq.DEALER)
        secure_client(self.socket, secret)
        self.socket.connect(f"tcp://127.0.0.1:{port}")
        self.say(Join(VERSION))

    def say(self, message):
        self.socket.send(encode(message))

    def post(self, sender, message):
        self.say(Mail([Envelope("", sender, CONTROLLER, encode(message))]))

    def obey(self, message):
        match message:
            case Welcome():
                inventory = Inventory("cpu", [f"cpu:{i}" for i in range(WORKERS_PER_HOST)], list(range(64)), {}, {})
                peers, name = PeerSettings("zmq", "", "127.0.0.1", 0, b""), secrets.token_hex(4)
                self.say(Offer(name, name, None, inventory, 0, self.files.config, self.content, BLOCK, peers, ""))
            case Beat():
                self.say(HostReport([], [], [], Vitals()))
            case Mail():
                for envelope in message.envelopes:
                    self.answer(envelope.receiver, decode(envelope.data))
            case Dismiss():  # The first launcher was not ready.
                time.sleep(0.05)
                self.say(Join(VERSION))

    def answer(self, name, message):
        match message:
            case TakeCensus():
                self.post(LAUNCHER, Census(message.epoch, [], [], FreeMemory(1 << 40)))
            case StartReplica(plan):
                for rank in range(len(plan.devices)):
                    self.post(f"{plan.name}.{rank}", Loaded(SHAPE, 0, "a stand-in"))
            case Survey() if name.startswith("cache-"):
                self.post(name, Listening(message.epoch, ""))
            case Survey():
                self.sequences[name] = {}
                self.steps.append((self, name))
                self.post(name, Released(message.epoch, [], []))
            case OpenPools():
                self.post(name, Pools(message.replica, [SHAPE], [], message.attempt))
            case Attach():
                self.post(name, Ready())
            case Open():
                self.post(name, Filled(message.lease, [1], 0))
            case Place():
                self.sequences[name][message.lease] = len(message.tokens)
            case Withdraw():
                computed = self.sequences[name].pop(message.lease) - 1
                self.post(name, Report([Progress(message.lease, computed, [], None, True)]))

    def step(self, name):
        running = self.sequences[name]
        plain = [number for lease, count in running.items() for number in (lease, count, random.randrange(1000, 9000))]
        wants_ack = next(iter(running.values()), 1) % (BLOCK // 2) == 0
        self.post(name, Report([], 0.01, plain, wants_ack=wants_ack))
        for lease in running:
            running[lease] += 1
        return len(running)


class StandIns(threading.Thread):
    """The replicas take turns, at one total rate whatever their number."""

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
            if self.stepping and due < (now := time.monotonic()):
                self.steps.rotate()
                host, name = self.steps[0]
                due = max(due, now - 0.002) + max(host.step(name), 1) / self.rate  # It never catches up in a burst.
        for each in by_socket:
            each.close()


def read_streams(selector, seconds):
    """Returns the number of events that arrived."""
    until, events = time.monotonic() + seconds, 0
    while time.monotonic() < until:
        for key, _ in selector.select(0.1):
            data = key.fileobj.recv(1 << 16)
            assert data, "a stream ended"
            events += data.count(b"\n\n\r\n")  # the end of a chunk
    return events


def totals(server):
    """Tokens, and the CPU seconds of the controller, the front end and the first launcher."""
    status = server.status()
    processes = status["controller"], status["front_ends"][0], status["launcher"]
    return status["requests"]["generated_tokens"], *(sum(psutil.Process(p["pid"]).cpu_times()[:2]) for p in processes)


def measure_round(server, selector, seconds):
    """A process's rate is the tokens for each second of its CPU time, all its upkeep included."""
    before, began = totals(server), time.monotonic()
    chunks = read_streams(selector, seconds)
    tokens, *cpu_s = (now - then for now, then in zip(totals(server), before, strict=True))
    figures = {
        "tokens/s carried": tokens / (time.monotonic() - began),
        "tokens in 100 chunks": 100 * tokens / max(chunks, 1),
    }
    for name, used_s in zip(("controller", "front end", "first launcher"), cpu_s, strict=True):
        figures[f"{name}, tokens/s through a core"] = tokens / max(used_s, CLOCK_TICK_S)
    return figures


def measure(arguments, workers, files, content):
    hosts, token = workers // WORKERS_PER_HOST, secrets.token_hex(16)
    streams = min(workers * SEQUENCES, MAX_OPEN_JOBS)
    replicas = streams // SEQUENCES
    os.environ["PADDOCK_CLUSTER_TOKEN"] = token
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    stand_ins = StandIns(hosts, arguments.rate, port, stretch(token), files, content)
    stand_ins.start()
    flags = "--device cpu --device-ids none"
    flags += f" --data-parallel-size {replicas} --tensor-parallel-size {workers // replicas} --api-server-count 1"
    flags += f" --listen 127.0.0.1:{port} --nnodes {hosts + 1} --drain-timeout 0 --host-timeout 60"
    with serve(arguments, flags) as server, selectors.DefaultSelector() as selector:
        for i in range(streams):
            body = json.dumps({"prompt": [1000 + i] * 32, "max_tokens": 8000, "stream": True, "ignore_eos": True})
            client = socket.create_connection(("127.0.0.1", server.port))
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            client.sendall(f"{head}Content-Type: application/json\r\n\r\n{body}".encode())
            selector.register(client, selectors.EVENT_READ)
        wait_until(lambda: sum(len(host.sequences[name]) for host, name in stand_ins.steps) == streams)
        stand_ins.stepping = True
        read_streams(selector, arguments.seconds / 2)
        rounds = [measure_round(server, selector, arguments.seconds) for _ in range(arguments.rounds)]
        stand_ins.ended = True
        stand_ins.join()
        for key in list(selector.get_map().values()):
            key.fileobj.close()
    return rounds


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--rate", type=int, default=8000, help="tokens a second that the stand-ins offer in all")
    parser.add_argument("--seconds", type=float, default=4, help="of each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = start(parser, workers=[8], rate=500, seconds=1, rounds=1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    files = prepare_model(resolve(Config(model=str(arguments.model), device="cpu")))
    content = content_digest(files)
    for workers in arguments.workers:
        rounds = measure(arguments, workers, files, content)
        for name in rounds[0]:
            print(f"{workers:4} workers, {name}: {spread([figures[name] for figures in rounds], ',.0f')}", flush=True)


if __name__ == "__main__":
    main()
