"""The host pool and sibling pools. The store has tests of its own."""

import pytest

from tests.cluster.harness import GATED_PADDLE_RUNNER, HASH_RUNNER, Server, prompt, varied_requests

SAMPLED = {"temperature": 1.0, "seed": 3}


@pytest.mark.parametrize("ranks", [1, 3])
def test_evicted_blocks_come_back_from_the_host_pool(ranks):
    settings = {"num_gpu_blocks_override": 6, "max_model_len": 384, "num_cpu_blocks": 32, "spares": False}
    with Server(tensor_parallel_size=ranks, **settings) as server:
        computed = server.ask(prompt(300), **SAMPLED)
        server.ask(prompt(360, seed=1))  # fills the device pool
        before = server.total("computed_prompt_tokens")
        again = server.ask(prompt(300), **SAMPLED)
        assert again == computed
        assert (again.cached_tokens, server.total("computed_prompt_tokens") - before) == (256, 44)
        server.wait_idle()
        assert next(pool for pool in server.pools() if pool["tier"] == "host")["cached_blocks"] >= 4


def test_a_siblings_blocks_are_copied():
    with Server(runner=GATED_PADDLE_RUNNER, data_parallel_size=2, spares=False) as server:
        computed = server.ask(prompt(300), **SAMPLED)
        holder, other = sorted(server.status()["workers"], key=lambda worker: -worker["generated_tokens"])
        with server.gate(place="load") as held:
            server.kill(holder["name"])
            held()
            again = server.ask(prompt(300), **SAMPLED)
        assert again == computed
        assert (again.cached_tokens, server.child(other["name"])["computed_prompt_tokens"]) == (256, 44)


def test_preempted_requests_go_through_the_host_pool():
    requests = varied_requests(8, prompt_len=20, max_tokens=200)
    recomputed, answers = {}, {}
    for host_blocks in (0, 256):
        settings = {"block_size": 16, "num_gpu_blocks_override": 20, "max_model_len": 256}
        with Server(runner=HASH_RUNNER, num_cpu_blocks=host_blocks, **settings) as server:
            with server.gate() as held:
                waiting = server.ask_all(requests)
                held()
            answers[host_blocks] = waiting()
            recomputed[host_blocks] = server.total("computed_prompt_tokens")
            server.wait_idle()
    assert answers[256] == answers[0]
    assert recomputed[256] < recomputed[0] / 2
