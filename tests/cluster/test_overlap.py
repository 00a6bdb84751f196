"""Planning a step while the one before it runs changes no answer."""

import pytest

from tests.cluster.harness import Server, prompt, varied_requests

PLAIN = [(prompt(20 + 9 * i, seed=i), {"max_tokens": 1 + 7 * i, "logprobs": None}) for i in range(8)]
SAMPLED = [(prompt(70, seed=20 + i), {"max_tokens": 50, "temperature": 1, "seed": i}) for i in range(4)]
ENDING = [
    (prompt(30, seed=30 + i), {"max_tokens": 90, "temperature": 1, "seed": i, "stop": ["e", "a"]}) for i in range(6)
]
ENDING += [(each, fields | {"stop": None, "ignore_eos": False, "logit_bias": {"2": 4}}) for each, fields in ENDING]
SCORED = [(prompt(45, seed=40), {"max_tokens": 5, "echo": True})]
GROUPS = [PLAIN + SAMPLED + ENDING + SCORED, varied_requests(8) + PLAIN]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.heavy)])
def test_answers_are_equal_with_early_ends_a_full_pool_and_a_kill(ranks):
    settings = {"tensor_parallel_size": ranks, "block_size": 16, "max_num_batched_tokens": 48, "max_model_len": 256}
    with Server(**settings, spares=False) as server:
        expected = [server.ask_all(group)() for group in GROUPS]
    assert {answer.choices[0]["finish_reason"] for answer in expected[0]} == {"stop", "length"}
    with Server(runner="tests.cluster.overlapping:OverlappingRunner", num_gpu_blocks_override=24, **settings) as server:
        with server.gate(100) as held:
            answers = server.ask_all(GROUPS[0])
            held()
            server.kill("mixed-0.0")
        assert [answers(), server.ask_all(GROUPS[1])()] == expected
        server.wait_idle()
        assert "planned before its tokens were known" in server.log
