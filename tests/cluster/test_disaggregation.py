"""Prefill and decode roles, and scaling."""

import os
import signal

import pytest

from tests.cluster.harness import (
    HASH_RUNNER,
    Server,
    assert_conforms,
    in_background,
    prompt,
    varied_requests,
    wait_for,
)

REQUESTS = varied_requests(8, prompt_len=200)
IN_PREFILL, LAST_OF_PREFILL, IN_DECODE = 140, 199, 230


def salted(salt):
    return [(each, fields | {"cache_salt": salt}) for each, fields in REQUESTS]


@pytest.fixture(scope="module")
def real_mixed_answers():
    with Server(spares=False) as server:
        return server.ask_all(REQUESTS)()


@pytest.fixture(scope="module")
def mixed_answers():
    with Server(runner=HASH_RUNNER, spares=False) as server:
        return server.ask_all(REQUESTS)()


@pytest.fixture(scope="module")
def server():
    settings = {"min_remote_prefill_tokens": 0, "max_num_batched_tokens": 48, "max_restarts": 100}
    with Server(runner=HASH_RUNNER, prefill=1, decode=1, **settings) as server:
        yield server


@pytest.mark.parametrize(
    ("prefill", "decode", "prefill_tp", "decode_tp"),
    [(2, 2, 1, 1), (1, 1, 3, 1), (1, 1, 1, 2)],
)
def test_layouts_give_the_reference_answers(real_mixed_answers, prefill, decode, prefill_tp, decode_tp):
    layout = {"prefill": prefill, "decode": decode, "prefill_tp": prefill_tp, "decode_tp": decode_tp}
    with Server(min_remote_prefill_tokens=0, spares=False, **layout) as server:
        assert_conforms(server.url, "tiny-llama")
        if prefill_tp == decode_tp:
            assert server.ask_all(REQUESTS)() == real_mixed_answers
        assert server.total("computed_prompt_tokens", "decode") == 0
        server.wait_idle()


@pytest.mark.parametrize("length", [1, 63, 64, 65])
def test_decode_computes_no_prompt_token(server, length):
    before = [server.total("computed_prompt_tokens", role) for role in ("prefill", "decode")]
    first, again = server.ask(prompt(length, seed=100 + length)), server.ask(prompt(length, seed=100 + length))
    assert first == again
    assert server.total("computed_prompt_tokens", "decode") == before[1]
    assert server.total("computed_prompt_tokens", "prefill") == before[0] + 2 * length - again.cached_tokens


def test_a_request_that_ends_with_its_first_token_never_runs_on_decode(server):
    before = server.total("generated_tokens", "decode")
    assert len(server.ask(prompt(100), max_tokens=1).token_ids) == 1
    assert server.total("generated_tokens", "decode") == before
    server.wait_idle()


def test_the_next_turn_reuses_what_decode_computed(server):
    turn = prompt(30, seed=50) + server.ask(prompt(30, seed=50), max_tokens=200).token_ids
    assert server.ask(turn + prompt(20)).cached_tokens == 192


def test_finished_chunks_move_while_later_ones_are_computed():
    with Server(runner=HASH_RUNNER, prefill=1, decode=1, max_num_batched_tokens=64) as server, server.gate(300) as held:
        in_background(server.ask, prompt(400))
        held()
        # With prefill held in its fifth chunk, only blocks that have already reached decode can serve this.
        answer = server.ask(prompt(400)[:260])
        assert (answer.cached_tokens, server.total("computed_prompt_tokens", "decode")) == (256, 4)


def test_a_full_decode_side_holds_prefill_back():
    with Server(runner=HASH_RUNNER, prefill=1, decode=1, num_gpu_blocks_override=5, max_model_len=320) as server:
        with server.gate(IN_DECODE) as held:
            answers = server.ask_all([(prompt(200, seed), {"max_tokens": 60}) for seed in range(6)])
            held()
            assert server.total("computed_prompt_tokens") == 200
            wait_for(lambda: [pool["used_blocks"] for pool in server.pools()] == [0, 4], "prefill's lease to end")
        assert all(len(answer.token_ids) == 60 for answer in answers())


@pytest.mark.parametrize("position", [IN_PREFILL, LAST_OF_PREFILL, IN_DECODE], ids=["before", "at", "after"])
@pytest.mark.parametrize("victim", ["prefill-0.0", "decode-0.0", "cache-prefill", "cache-decode"])
def test_any_process_can_die_around_the_hand_off(server, mixed_answers, victim, position):
    restarts = server.child(victim)["restarts"]
    with server.gate(position) as held:
        answers = server.ask_all(salted(f"{victim} {position}"))
        held()
        server.kill(victim)
    assert answers() == mixed_answers
    server.wait_restarts(victim, restarts + 1)
    server.wait_idle()


@pytest.mark.parametrize("victim", ["cache-prefill", "cache-decode"])
def test_a_manager_dies_while_it_owes_a_copy(server, mixed_answers, victim):
    with server.gate(LAST_OF_PREFILL) as held:
        first, fields = salted(victim)[0]
        answer = in_background(server.ask, first, **fields)
        held()
        manager, tokens = server.child("cache-decode")["pid"], server.total("generated_tokens")
        os.kill(manager, signal.SIGSTOP)
    wait_for(lambda: server.total("generated_tokens") > tokens, "prefill to finish")
    server.kill(victim)
    if victim == "cache-prefill":
        os.kill(manager, signal.SIGCONT)
    assert answer.result() == mixed_answers[0]
    server.wait_idle()


@pytest.mark.parametrize("position", [0, IN_PREFILL, LAST_OF_PREFILL, IN_DECODE])
def test_a_client_that_goes_away_leaks_no_block(server, position):
    with server.gate(position) as held, server.stream(prompt(200), max_tokens=3000, cache_salt=str(position)):
        held()
    server.wait_idle()


@pytest.mark.parametrize(("lost", "left"), [("prefill", "decode"), ("decode", "prefill")])
def test_one_role_serves_alone(mixed_answers, lost, left):
    with Server(runner=HASH_RUNNER, prefill=1, decode=1, max_restarts=0) as server:
        server.kill(f"{lost}-0.0")
        wait_for(lambda: server.child(f"{lost}-0.0")["state"] == "failed")
        assert server.ask_all(REQUESTS)() == mixed_answers
        assert server.total("generated_tokens", left) == server.total("generated_tokens")
        assert server.status()["state"] == "degraded"


def scale_under_load(server, expected, *flags):
    scaling = in_background(server.run, "scale", *flags)
    while not scaling.done():
        assert server.ask_all(REQUESTS)() == expected
    assert scaling.result().returncode == 0, scaling.result().stderr
    assert server.ask_all(REQUESTS)() == expected
    server.wait_idle()
    return {worker["name"]: worker["device"] for worker in server.status()["workers"]}


def settled(server):
    """The workers, less the figures that change by themselves."""
    moving = dict.fromkeys(["uptime_s", "silent_s", "cpu_percent", "memory_bytes"])
    return [worker | moving for worker in server.status()["workers"]]


def test_a_freed_device_takes_the_other_role(mixed_answers):
    with Server(runner=HASH_RUNNER, prefill=2, decode=1, device_ids="0,1,2") as server:
        devices = scale_under_load(server, mixed_answers, "--prefill=1", "--decode=2")
        assert devices == {"prefill-0.0": "cpu:0", "decode-1.0": "cpu:1", "decode-0.0": "cpu:2"}
        before = settled(server)
        for flags, words in [("--decode=3", "needs 4 devices"), ("--data-parallel-size=2", "--prefill or --decode")]:
            refused = server.run("scale", flags)
            assert refused.returncode == 2 and words in refused.stderr
        assert settled(server) == before


def test_the_mixed_role_grows(mixed_answers):
    with Server(runner=HASH_RUNNER, device_ids="0,1") as server:
        assert len(scale_under_load(server, mixed_answers, "--data-parallel-size=2")) == 2
        assert server.child("mixed-1.0")["generated_tokens"]


def test_a_replica_that_leaves_moves_its_requests_with_their_kv(mixed_answers):
    with Server(runner=HASH_RUNNER, data_parallel_size=2) as server:
        server.ask(prompt(5))  # Idle replicas take turns, so the next request goes to the one that will leave.
        with server.gate(IN_DECODE) as held:
            answer = in_background(server.ask, REQUESTS[0][0], **REQUESTS[0][1])
            assert held() == server.child("mixed-1.0")["pid"]
            scaling = in_background(server.run, "scale", "--data-parallel-size=1")
            wait_for(lambda: server.child("mixed-1.0")["state"] == "draining")
        assert answer.result() == mixed_answers[0]
        assert scaling.result().returncode == 0
        (worker,) = server.status()["workers"]
        assert worker["computed_prompt_tokens"] == 5 and worker["generated_tokens"] > 24
        server.wait_idle()
        assert len(server.pools()) == 1
