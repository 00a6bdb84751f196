"""Scaling and restarting on doubles of cards whose memory runs out."""

import signal

import pytest

from tests.cluster.harness import Server, in_background, prompt, wait_for
from tests.doubles import card_memory
from tests.doubles.cards import card_environment
from tests.doubles.nvml import nvml_environment
from tests.pools.cluster_contract import SIZE, greedy

MIB = 1 << 20
CARD_BYTES = 4 << 30


@pytest.fixture(scope="module")
def cards():
    return card_environment("gpu", 3, CARD_BYTES) | nvml_environment(3)


@pytest.fixture(scope="module")
def server(cards):
    layout = {"prefill": 1, "decode": 2, "min_remote_prefill_tokens": 1, "max_restarts": 1, "hang_timeout": 120}
    sizes = {"block_size": SIZE, "max_model_len": 160, "num_gpu_blocks_override": 4096, "max_num_seqs": 1}
    with Server(
        device="gpu", runner="tests.pools.capturing_runner:Uncapturable", env=cards, **layout, **sizes
    ) as server:
        yield server


def texts(server, kind):
    return [event["text"] for event in server.status()["events"] if event["kind"] == kind]


def managers(server):
    return [each["pid"] for each in server.status()["cache_managers"]]


def test_graphs_that_were_only_the_default_are_dropped_when_capture_fails(server):
    assert server.ask(prompt(100)).token_ids == greedy(prompt(100))
    assert all(
        "stream is not capturing" in text and "--no-use-cudagraph" in text for text in texts(server, "no_graphs")
    )
    assert texts(server, "no_graphs") and not texts(server, "died")


def test_graphs_that_were_asked_for_end_the_start():
    environment, runner = card_environment("gpu", 1) | nvml_environment(1), "tests.pools.capturing_runner:Uncapturable"
    sizes = {"num_gpu_blocks_override": 64, "max_model_len": 160}
    with Server(device="gpu", runner=runner, env=environment, use_cudagraph=True, wait=False, **sizes) as server:
        assert server.wait_exit() == 1
        assert "--no-use-cudagraph" in server.log.splitlines()[-1]


def test_a_card_changes_role_under_load_once_its_old_pool_is_closed(server, cards):
    before, requests = managers(server), [(prompt(100, seed), {}) for seed in range(2)]
    # There is now room on the card for one pool, and not for two.
    rest = card_memory.allocate(2, CARD_BYTES - card_memory.used_bytes(2, cards) - MIB, cards)
    server.kill("decode-0.0", signal.SIGSTOP)  # Its one slot stays taken, so the other request cannot move yet.
    with server.gate(110) as held:
        answers = server.ask_all(requests)
        assert held() == server.child("decode-1.0")["pid"]
        assert server.child("decode-1.0")["device"] == "gpu:2"
        scaling = in_background(server.run, "scale", "--prefill", 2, "--decode", 1)
        wait_for(lambda: texts(server, "draining"))
    wait_for(lambda: not server.child("decode-1.0")["pid"], "the leaving worker to end")
    assert not server.child("prefill-1.0")["pid"]
    server.kill("decode-0.0", signal.SIGCONT)
    assert scaling.result().returncode == 0
    rest.release()
    assert [answer.token_ids for answer in answers()] == [greedy(tokens) for tokens, _ in requests]
    assert server.child("prefill-1.0")["device"] == "gpu:2"
    assert (managers(server), texts(server, "failed")) == (before, [])


def test_a_pool_that_cannot_be_made_fails_only_its_own_replica(server, cards):
    assert server.run("scale", "--prefill", 1, "--decode", 1).returncode == 0
    wait_for(lambda: not card_memory.used_bytes(2, cards), "the card to be empty")
    before = managers(server)
    intruder = card_memory.allocate(2, CARD_BYTES - MIB, cards)
    refusal = server.run("scale", "--decode", 2)
    assert refusal.returncode and "decode-1 can have no pools: gpu:2 has no room" in refusal.stderr
    assert (managers(server), texts(server, "died")) == (before, [])
    assert [each["name"] for each in server.status()["replicas"] if each["state"] != "ready"] == ["decode-1"]
    assert server.ask(prompt(100, 9)).token_ids == greedy(prompt(100, 9))
    intruder.release()
    assert server.run("restart", "decode-1").returncode == 0
    assert server.status()["state"] == "ready"
