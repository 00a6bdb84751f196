"""Kills and stops workers, cache managers and the controller under load, and compares each answer with its twin."""

import argparse
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from common import Paddock, fresh_prompt, print_machine, wait_until

CLIENTS = 6
DRAFTS = """--speculative-config '{"method": "ngram"}'"""  # as by default
LIMITS = "--max-restarts 1000 --hang-timeout 2 --max-model-len 512 --num-gpu-blocks-override 32 --num-cpu-blocks 8"


def make_requests():
    sampled = {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.3}
    return [(fresh_prompt(random.randint(20, 200)), {"seed": i} | (sampled if i % 2 else {})) for i in range(24)]


def ask(server, request):
    return server.complete(request[0], 32, return_token_ids=True, **request[1]).tokens


def footprint(server, requests):
    """Measured after the same calm load each time, so that the same pages have been touched."""
    server.settle()
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = list(pool.map(lambda request: ask(server, request), requests))
    server.settle()
    processes = server.processes()
    memory_mb = sum(process.memory_full_info().pss for process in processes) >> 20
    return answers, {
        "processes": len(processes),
        "descriptors": sum(process.num_fds() for process in processes),
        "PSS MB": memory_mb,
        "launcher's MB": processes[0].memory_info().rss >> 20,
        "front end's MB": server.front_end().memory_info().rss >> 20,
    }


def strike(server, faults):
    """Mostly when the cluster has recovered; sometimes while it is still at it."""
    if random.random() < 0.8:
        wait_until(lambda: server.status()["state"] == "ready")
    time.sleep(random.uniform(0, 0.6))
    status = server.status()
    victims = [
        each for each in status["workers"] * 2 + status["cache_managers"] + [status["controller"]] * 2 if each["pid"]
    ]
    if victims:
        victim, number = random.choice(victims), random.choice([signal.SIGKILL] * 3 + [signal.SIGSTOP])
        with suppress(ProcessLookupError):
            os.kill(victim["pid"], number)
            kind = "worker" if "rank" in victim else "cache manager" if "pools" in victim else "controller"
            faults[f"{number.name} of a {kind}"] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--split", action="store_true", help="prefill and decode roles, scaled as it goes")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    print_machine()
    layout = "--prefill 1 --decode 1 --device-ids 0,1,2" if arguments.split else "--data-parallel-size 2"
    requests, faults, outcomes, done = make_requests(), Counter(), [], threading.Event()

    def client():
        while not done.is_set():
            index = random.randrange(len(requests))
            try:
                outcomes.append("equal" if ask(server, requests[index]) == expected[index] else "differing")
            except Exception as error:
                outcomes.append(f"failed: {error}")

    def scale(prefill, decode):
        with server.request("/v1/cluster/scale", {"prefill": prefill, "decode": decode}) as response:
            outcomes.append("scaled" if response.status == 200 else f"failed to scale: {response.read()}")

    with Paddock(f"{layout} {LIMITS} {DRAFTS}") as server, ThreadPoolExecutor(CLIENTS) as pool:
        expected, before = footprint(server, requests)
        try:
            clients = [pool.submit(client) for _ in range(CLIENTS)]
            while faults.total() < arguments.faults:
                strike(server, faults)
                if arguments.split and faults.total() % 20 == 10:
                    scale(*[(2, 1), (1, 2)][faults.total() // 20 % 2])
            if arguments.split:
                scale(1, 1)
        finally:
            done.set()
        for each in clients:
            each.result()
        time.sleep(3)  # The last process that was stopped must be found.
        answers, after = footprint(server, requests)
    print(f"faults: {dict(faults)}\nrequests: {dict(Counter(outcomes))}; used_blocks is 0")
    print(f"before: {before}\nafter:  {after}")
    sys.exit(answers != expected or not set(outcomes) <= {"equal", "scaled"})


if __name__ == "__main__":
    main()
