"""A real cluster whose roles follow its load, while its processes are killed."""

import itertools
from contextlib import contextmanager
from threading import Event

import pytest

from tests.cluster.harness import DEADLINE_S, HASH_RUNNER, HTTP, Server, in_background, varied_requests, wait_for

pytestmark = pytest.mark.heavy

LONG_PROMPTS = varied_requests(8, prompt_len=300, max_tokens=12)
LONG_ANSWERS = varied_requests(12, prompt_len=20, max_tokens=150)


@contextmanager
def load(server, requests, twins):
    """Each request is sent again and again, and never finds its prompt in the cache."""
    stop = Event()

    def repeat(index):
        prompt, fields = requests[index]
        for turn in itertools.count():
            assert server.ask(prompt, **fields, cache_salt=f"{id(stop)} {index} {turn}") == twins[index]
            if stop.is_set():
                return turn + 1

    clients = [in_background(repeat, index) for index in range(len(requests))]
    try:
        yield
    finally:
        stop.set()
    print(sum(client.result(DEADLINE_S) for client in clients), "answers were equal to their twins")


def wait_for_decision(server, prefill, decode):
    def decided():
        last = (server.status()["autoscale"] or {}).get("last_decision")
        return last and last["to"] == {"prefill": prefill, "decode": decode} and last

    return wait_for(decided, f"a move to {prefill} prefill and {decode} decode", 240)


def wait_for_replicas(server, *names):
    wanted = [(name, "ready") for name in names]
    wait_for(lambda: [(each["name"], each["state"]) for each in server.status()["replicas"]] == wanted, str(names))


def test_the_roles_change_both_ways_and_no_answer_does():
    with Server(runner=HASH_RUNNER, spares=False) as plain:
        twins = [plain.ask_all(requests)() for requests in (LONG_PROMPTS, LONG_ANSWERS)]
    settings = {"prefill": 2, "decode": 2, "autoscale": True, "max_num_batched_tokens": 64, "max_restarts": 100}
    with Server(runner="tests.cluster.runners:CostlyHashRunner", **settings) as server:
        with load(server, LONG_PROMPTS, twins[0]):
            wait_for(lambda: server.total("generated_tokens", "decode"))
            server.kill("prefill-1.0")
            first = wait_for_decision(server, 3, 1)
            server.kill("decode-0.0")  # The other is leaving, so the role has none for a while.
            wait_for_replicas(server, "prefill-0", "prefill-1", "prefill-2", "decode-0")
            server.kill("controller")
            server.wait_restarts("controller", 1)
            assert wait_for_decision(server, 3, 1)["reason"] == first["reason"]
        with load(server, LONG_ANSWERS, twins[1]):
            wait_for(lambda: server.child("decode-0.0")["running"])
            server.kill("decode-0.0")
            last = wait_for_decision(server, 1, 3)
            server.kill("prefill-0.0")
            wait_for_replicas(server, "prefill-0", "decode-0", "decode-1", "decode-2")
            metrics, shown = HTTP.get(f"{server.url}/metrics").text, " ".join(server.run("status").stdout.split())
        server.wait_idle()
        status = server.status()
        assert status["requests"]["failed"] == 0 and status["requests"]["resumed"] > 0
        assert 'paddock:desired_replicas{role="decode"}' in metrics
        assert f"1 prefill and 3 decode: {last['reason']}" in shown
        assert f"to 1 prefill and 3 decode: {last['reason']}" in server.log
