"""Several replicas on one card, in a cluster on doubles of the driver and of NVML."""

import pytest

from tests.cluster.harness import Server, prompt
from tests.doubles.cards import card_environment
from tests.doubles.nvml import nvml_environment
from tests.pools.cluster_contract import SIZE, greedy

MIB = 1 << 20
ALLOWANCES = 3 * 640 * MIB  # for two cache managers, and for the worker of the empty slot


@pytest.fixture(scope="module")
def server():
    environment = card_environment("gpu", 1, ALLOWANCES + 30 * MIB) | nvml_environment(1)
    layout = {"device_ids": "0,0,0", "prefill": 1, "decode": 1, "min_remote_prefill_tokens": 1, "spares": False}
    sizes = {"block_size": SIZE, "max_num_seqs": 512, "use_cudagraph": False}
    with Server(
        device="gpu", runner="tests.pools.card_runner:CardRunner", env=environment, **layout, **sizes
    ) as server:
        yield server


def test_one_card_runs_prefill_and_decode(server):
    tokens = prompt(100, seed=1)
    assert server.ask(tokens).token_ids == greedy(tokens)
    assert server.total("computed_prompt_tokens", "prefill") >= 96
    status = server.status()
    assert [worker["device"] for worker in status["workers"]] == ["gpu:0", "gpu:0"]
    assert [card["device"] for card in status["hosts"][0]["cards"]] == ["gpu:0"]
    assert sorted(pool["replica"] for pool in server.pools()) == ["decode-0", "prefill-0"]
    assert all(8 * MIB < pool["bytes"] <= 9 * MIB for pool in server.pools())  # 90% of a third


def test_a_replica_restarts_and_another_is_added_beside_its_neighbour(server):
    tokens, neighbour = prompt(100, seed=2), server.child("prefill-0.0")["pid"]
    with server.gate(110) as held:
        answers = server.ask_all([(tokens, {})])
        assert held() == server.child("decode-0.0")["pid"]
        server.kill("decode-0.0")
        assert answers()[0].token_ids == greedy(tokens)
    server.wait_restarts("decode-0.0", 1)
    assert server.child("prefill-0.0")["pid"] == neighbour

    assert server.run("scale", "--decode", 2).returncode == 0
    assert [worker["device"] for worker in server.status()["workers"]] == ["gpu:0"] * 3
    assert server.ask(tokens[:-1]).token_ids == greedy(tokens[:-1])
    assert "has 3 (gpu:0, gpu:0, gpu:0)" in server.run("scale", "--decode", 3).stderr
