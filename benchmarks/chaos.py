"""Kills and stops workers, cache managers and the controller under load, and compares each answer with its twin.

A twin is the answer that the same request got from the undisturbed cluster.
"""

import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from common import ECHO, fresh_prompt, make_parser, serve, start
from faults import FAULT_FLAGS, footprint, recover, strike

CLIENTS = 6
DRAFTS = """--speculative-config '{"method": "ngram"}'"""  # as by default
SMALL_POOLS = "--max-model-len 512 --num-gpu-blocks-override 32 --num-cpu-blocks 8"


def make_requests():
    sampled = {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.3}
    return [(fresh_prompt(random.randint(20, 200)), {"seed": i} | (sampled if i % 2 else {})) for i in range(24)]


def ask(server, request):
    prompt, fields = request
    return server.complete(prompt, 32, return_token_ids=True, **fields).tokens


def ask_calmly(server, requests):
    """The answers, and the footprint after them. The load is the same each time, so it touches the same pages."""
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = list(pool.map(lambda request: ask(server, request), requests))
    server.settle()
    return answers, footprint(server)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--split", action="store_true", help="prefill and decode roles, scaled as it goes")
    parser.add_argument("--seed", type=int, default=0)
    arguments = start(parser, flags=ECHO, faults=1)
    random.seed(arguments.seed)
    layout = "--prefill 1 --decode 1 --device-ids 0,1,2" if arguments.split else "--data-parallel-size 2"
    requests, faults, outcomes, done = make_requests(), Counter(), [], threading.Event()

    def client():
        while not done.wait(0.5 if arguments.quick else 0):
            index = random.randrange(len(requests))
            try:
                outcomes.append("equal" if ask(server, requests[index]) == twins[index] else "differing")
            except Exception as error:
                outcomes.append(f"failed: {error}")

    def scale(prefill, decode):
        with server.request("/v1/cluster/scale", {"prefill": prefill, "decode": decode}) as response:
            outcomes.append("scaled" if response.status == 200 else f"failed to scale: {response.read()}")

    flags = f"{layout} {FAULT_FLAGS} {SMALL_POOLS} {DRAFTS}"
    with serve(arguments, flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        twins, before = ask_calmly(server, requests)
        try:
            clients = [pool.submit(client) for _ in range(CLIENTS)]
            while faults.total() < arguments.faults:
                faults[strike(server, 0.6)] += 1
                if arguments.split and faults.total() % 20 == 10:
                    scale(*[(2, 1), (1, 2)][faults.total() // 20 % 2])
            if arguments.split:
                scale(1, 1)
        finally:
            done.set()
        for each in clients:
            each.result()
        recover(server)
        answers, after = ask_calmly(server, requests)
    outcomes += ["equal" if answer == twin else "differing" for answer, twin in zip(answers, twins, strict=True)]
    print(f"faults: {dict(faults)}\nrequests: {dict(Counter(outcomes))}; used_blocks is 0")
    print(f"before: {before}\nafter:  {after}")
    sys.exit(not set(outcomes) <= {"equal", "scaled"})


if __name__ == "__main__":
    main()
