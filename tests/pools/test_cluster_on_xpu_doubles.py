"""A whole cluster on the double of Paddle's XPU calls, on cards whose free memory lies in fragments."""

import pytest

from tests.cluster.harness import Server, prompt
from tests.doubles.cards import card_environment
from tests.pools.cluster_contract import SIZE, greedy

PIECE_BYTES = 2 << 30  # Going by the free memory alone, each pool would take 2.5 GiB.


@pytest.fixture(scope="module")
def server():
    environment = card_environment("xpu") | {"CARD_DOUBLE_PIECE_BYTES": str(PIECE_BYTES)}
    sizes = {"block_size": SIZE, "max_model_len": 160, "max_num_seqs": 256}
    layout = {"prefill": 1, "decode": 1, "min_remote_prefill_tokens": 1}
    with Server(
        device="xpu", runner="tests.pools.card_runner:WideRunner", env=environment, **layout, **sizes
    ) as server:
        yield server


def test_the_pools_fit_the_largest_fragment(server):
    sizes = [pool["bytes"] for pool in server.pools() if pool["tier"] == "device"]
    assert len(sizes) == 2 and all(PIECE_BYTES // 4 < size <= PIECE_BYTES for size in sizes)


def test_a_killed_workers_kv_survives_on_the_card(server):
    tokens = prompt(100, seed=1)
    with server.gate(110) as held:
        answers = server.ask_all([(tokens, {})])
        held()
        server.kill("decode-0.0")
        assert answers()[0].token_ids == greedy(tokens)
    server.wait_restarts("decode-0.0", 1)
    assert server.total("computed_prompt_tokens") <= 102
