"""A draft model changes no answer, whether its drafts are good or bad."""

import json
import shutil

import pytest

from tests.cluster.harness import DATA, HASH_RUNNER, HTTP, TINY, Server, paddock, prompt, varied_requests
from tests.cluster.test_exactly_once import count_pools
from tests.hosts.network import TOKEN, Joined, join_port
from tests.hosts.test_joining import HERE, refusal

POOR = DATA / "models/tiny-qwen2"
SLOW = "tests.cluster.slow_paddle:SlowPaddleRunner"
SETTINGS = {"block_size": 16, "max_num_batched_tokens": 48, "max_model_len": 256, "spares": False}
REQUESTS = [*varied_requests(4, max_tokens=40), (prompt(9), {"temperature": 1, "min_p": 0.2, "seed": 5})]
NONE = '{"method": "none"}'


def drafting(model, **settings):
    return Server(runner=SLOW, speculative_config=json.dumps({"model": str(model)}), **SETTINGS | settings)


def plain_answers(**settings):
    with Server(speculative_config=NONE, **SETTINGS | settings) as server:
        answers = server.ask_all(REQUESTS)()
        assert "speculation: none\n" in server.log and counts(server) == (0, 0)
        return answers


@pytest.fixture(scope="module")
def expected():
    return plain_answers()


def counts(server):
    requests = server.status()["requests"]
    return requests["draft_tokens"], requests["kept_draft_tokens"]


def one_by_one(server):
    return [server.ask(each, **fields) for each, fields in REQUESTS]


def test_a_model_that_drafts_for_itself_is_always_right_also_through_a_kill(expected):
    with drafting(TINY) as server:
        assert f"speculation: the draft model {TINY}, up to 6 tokens" in server.log
        pools = count_pools(server, host_pool=False, draft_model=True)
        assert one_by_one(server) == expected
        drafted, kept = counts(server)
        assert drafted == kept > 100
        assert f"{kept} of {drafted} drafted tokens kept (100%)" in server.run("status").stdout
        metrics = HTTP.get(f"{server.url}/metrics").text
        for name in ("draft", "accepted"):
            assert f'paddock:spec_decode_num_{name}_tokens_total{{replica="mixed-0",role="mixed"}} {kept}.0' in metrics
        assert [pool["tier"] for pool in server.pools()] == ["device", "draft"]

        with server.gate(115, place="draft") as held:
            answers = server.ask_all(REQUESTS)
            held()
            server.kill("mixed-0.0")
        assert answers() == expected
        server.wait_idle()
        assert count_pools(server, host_pool=False, draft_model=True) == pools


def test_a_poor_model_is_soon_left_alone_and_changes_nothing_after_a_hand_off(expected):
    with drafting(POOR, prefill=1, decode=1) as server:
        assert one_by_one(server) == server.ask_all(REQUESTS)() == expected
        requests, (drafted, kept) = server.status()["requests"], counts(server)
        assert requests["hand_offs"] and kept < drafted / 2 and drafted < requests["generated_tokens"]
        assert sorted(count_pools(server, False, draft_model=True)) == ["decode-0.0", "decode-0.draft", "prefill-0.0"]


@pytest.mark.heavy
def test_two_ranks_share_one_draft_model():
    expected = plain_answers(tensor_parallel_size=2)
    with drafting(TINY, tensor_parallel_size=2) as server:
        assert one_by_one(server) == expected
        assert counts(server)[1] > 50
        assert len(count_pools(server, host_pool=False, draft_model=True)) == 3


@pytest.mark.heavy
def test_a_joined_host_drafts_with_its_own_copy_but_not_with_another_model(expected, tmp_path):
    copy = shutil.copytree(TINY, tmp_path / "copy")
    with drafting(
        TINY, env=TOKEN, listen="127.0.0.1:0", prefill=1, decode=1, device_ids="0", nnodes=2, wait=False
    ) as server:
        assert "Its draft model has the digest" in refusal(server, draft_model=POOR)
        with Joined(HERE, server, f"localhost:{join_port(server)}", draft_model=copy, splitwise_role="decode"):
            server.wait_started()
            assert one_by_one(server) == expected
            assert counts(server)[1] > 50


def test_a_runner_with_only_forward_cannot_be_asked_for_drafts():
    result = paddock("serve", TINY, "--port=0", "--runner", HASH_RUNNER, "--speculative-config", '{"method": "ngram"}')
    assert result.returncode and "can have no drafts: drop --speculative-config" in result.stderr.splitlines()[-1]
