"""A long chaos run with everything on. It exits with 1 if a request fails, or if an answer differs from its twin.

The model is a mixture of experts, with quantized weights and drafts, in split roles, with a host pool and a store.
Three tenants ask in all three dialects, while `paddock update` switches between 4 and 8 bits, and while workers, cache
managers, the controller and the spares are killed and stopped. A request has two twins, one for each width of weights:
the answers that it got from the undisturbed cluster.

The run has several rounds. After each the clients pause, and a row shows what the cluster holds.
"""

import json
import random
import secrets
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from common import PADDOCK, TIMEOUT_S, TINY_MODELS, make_parser, serve, start, wait_until
from dialects import DIALECTS, ask
from faults import FAULT_FLAGS, footprint, recover, strike

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CLIENTS, ANSWER_TOKENS = 6, 32
FIRST_BITS, OTHER_BITS = "wint4", "wint8"
TENANTS = {"heavy": {"weight": 3}, "light": {}, "sharing": {"share_cache": True}}
# Fewer slots than clients make requests give way, and the pools are small enough to evict.
FLAGS = (
    f"--prefill 1 --decode 1 --quantization {FIRST_BITS} --max-num-seqs 4 --max-model-len 512 "
    """--num-gpu-blocks-override 16 --num-cpu-blocks 8 --speculative-config '{"method": "ngram"}'"""
)
WORDS = ["the", "old", "horse", "gate", "field", "runs", "past", "a", "green", "barn", "and", "waits"]


@dataclass(frozen=True)
class Request:
    dialect: str
    question: str
    seed: int
    temperature: float

    def send(self, server, *, tenant, stream, is_cold):
        """A cold request finds nothing in any cache, so its whole prompt is computed and stored."""
        fields = {"seed": self.seed, "temperature": self.temperature, "top_p": 0.95, "stream": stream}
        if is_cold:
            fields["cache_salt"] = secrets.token_hex(8)
        return ask(server, self.dialect, self.question, ANSWER_TOKENS, fields, key_of(tenant))


def key_of(tenant):
    return f"key-of-{tenant}"


def make_requests(count):
    """A model that copies from its prompt gets drafts."""
    requests, dialects = [], list(DIALECTS)
    for index in range(count):
        question = f"Copy this text: {' '.join(random.choices(WORDS, k=random.randint(10, 80)))}"
        requests.append(Request(dialects[index % 3], question, index, 0.9 if index % 2 else 0))
    return requests


def ask_calmly(server, requests):
    server.settle()
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = pool.map(lambda each: each.send(server, tenant="light", stream=False, is_cold=True), requests)
        return dict(zip(requests, answers, strict=True))


def update(server, quantization):
    """Returns the outcome."""
    command = [*shlex.split(PADDOCK), "update", "--url", server.url, "--quantization", quantization]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    return "done" if result.returncode == 0 else f"failed: {result.stderr.strip()}"


def is_updating(server):
    return server.status()["update"]["state"] not in ("done", "failed")


class Run:
    def __init__(self, server, arguments):
        self.server, self.arguments, self.requests = server, arguments, make_requests(arguments.requests)
        self.twins = []  # for each width of weights, {request: answer}
        self.outcomes, self.faults, self.updates = [], Counter(), Counter()
        self.faults_in_updates, self.began = 0, time.monotonic()

    def record_twins(self):
        for following in (OTHER_BITS, FIRST_BITS):
            self.twins.append(ask_calmly(self.server, self.requests))
            if (outcome := update(self.server, following)) != "done":
                raise RuntimeError(f"an undisturbed update {outcome}")
        self.server.settle()
        self.began = time.monotonic()

    def check_one(self):
        request = random.choice(self.requests)
        manner = {"tenant": random.choice(list(TENANTS)), "stream": random.random() < 0.7}
        manner["is_cold"] = random.random() < 0.3
        twins = [each[request] for each in self.twins]
        try:
            answer = request.send(self.server, **manner)
            outcome, details = "equal" if answer in twins else "differing", f"{answer}\n  twins: {twins}"
        except Exception as error:
            outcome, details = "failed", repr(error)
        self.outcomes.append((request.dialect, outcome))
        if outcome != "equal":
            print(f"{outcome.upper()} at {time.strftime('%X')}: {request}, {manner}\n  {details}", flush=True)

    @contextmanager
    def clients(self):
        def client():
            while not done.is_set():
                self.check_one()
                done.wait(self.arguments.client_pause)

        done = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            futures = [pool.submit(client) for _ in range(CLIENTS)]
            try:
                yield
            finally:
                done.set()
        for future in futures:
            future.result()

    def strike(self, **manner):
        self.faults[strike(self.server, self.arguments.fault_pause, spares=True, **manner)] += 1

    def strike_through_an_update(self, quantization, until):
        """An update gets a fixed number of faults, since one that was struck without end might never finish."""
        with ThreadPoolExecutor(1) as pool:
            updating = pool.submit(update, self.server, quantization)
            wait_until(lambda: updating.done() or is_updating(self.server), every_s=0.1)
            for _ in range(self.arguments.update_faults):
                self.strike(at_once=True)
                if is_updating(self.server):
                    self.faults_in_updates += 1
        self.updates[updating.result()] += 1
        while time.monotonic() < until:
            self.strike()

    def run_round(self, until):
        """It ends on the weights that it began with, so that the rows can be compared."""
        middle = (time.monotonic() + until) / 2
        with self.clients():
            self.strike_through_an_update(OTHER_BITS, middle)
            self.strike_through_an_update(FIRST_BITS, until)
        recover(self.server)

    def row(self):
        return {
            "minutes": f"{(time.monotonic() - self.began) / 60:.1f}",
            "requests": len(self.outcomes),
            "faults": self.faults.total(),
            "updates": self.updates.total(),
            "weights": self.server.status()["quantization"],
            **footprint(self.server),
        }

    def print_totals(self):
        status = self.server.status()
        counts = ("hand_offs", "resumed", "preemptions", "draft_tokens", "kept_draft_tokens")
        print(f"faults: {dict(sorted(self.faults.items()))}")
        print(f"updates: {dict(self.updates)}; {self.faults_in_updates} of the faults came during one")
        print(f"the cluster counted: { {name: status['requests'][name] for name in counts} }")
        print(f"tokens found in each tier: { {tier['tier']: tier['hit_tokens'] for tier in status['tiers']} }")
        print(f"requests in each dialect: {dict(Counter(dialect for dialect, _ in self.outcomes))}")
        print(f"requests: {dict(Counter(outcome for _, outcome in self.outcomes))}; used_blocks is 0")

    def has_passed(self):
        return {outcome for _, outcome in self.outcomes} == {"equal"} and self.updates["done"] > 0


def print_row(row, *, with_heading=False):
    if with_heading:
        print("  ".join(row))
    print("  ".join(f"{value:>{len(name)}}" for name, value in row.items()), flush=True)


def main():
    parser = make_parser(__doc__, MODEL)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=10, help="each has two updates")
    parser.add_argument("--requests", type=int, default=18, help="different ones, which the clients choose from")
    parser.add_argument("--fault-pause", type=float, default=4, help="the most seconds before the next fault")
    parser.add_argument("--update-faults", type=int, default=3, help="faults that follow the start of each update")
    parser.add_argument("--client-pause", type=float, default=0, help="seconds between a client's requests")
    parser.add_argument("--log-dir", type=Path, help="a folder in which to keep the cluster's log")
    parser.add_argument("--seed", type=int, default=0)
    quick = {"minutes": 0, "rounds": 1, "requests": 6, "client_pause": 1, "fault_pause": 0.1, "update_faults": 1}
    arguments = start(parser, model=TINY_MODELS / "tiny-granitemoe", **quick)
    random.seed(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        tenants = {name: settings | {"keys": [key_of(name)]} for name, settings in TENANTS.items()}
        Path(folder, "tenants.yaml").write_text(json.dumps({"version": 1, "tenants": tenants}))
        log_dir = arguments.log_dir.resolve() if arguments.log_dir else folder
        flags = f"{FLAGS} {FAULT_FLAGS} --tenants {folder}/tenants.yaml --log-dir {shlex.quote(str(log_dir))}"
        flags += f" --kvcache-storage-backend file --kvcache-storage-url {folder}/store?max_gib=0.5"
        with serve(arguments, flags, key_of("light")) as server:
            run = Run(server, arguments)
            run.record_twins()
            print_row(run.row(), with_heading=True)
            for number in range(1, arguments.rounds + 1):
                run.run_round(until=run.began + 60 * arguments.minutes * number / arguments.rounds)
                print_row(run.row())
            run.print_totals()
    print("passed" if run.has_passed() else "FAILED")
    sys.exit(not run.has_passed())


if __name__ == "__main__":
    main()
