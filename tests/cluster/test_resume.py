"""A process dies, and every stream equals its undisturbed twin."""

import os
import shutil
import signal

import pytest

from tests.cluster.harness import (
    GATED_PADDLE_RUNNER,
    HASH_RUNNER,
    TINY,
    Answer,
    RequestFailed,
    Server,
    in_background,
    prompt,
    varied_requests,
    wait_for,
)

IN_PREFILL, IN_DECODE = 40, 130  # positions, for prompts of about 100 tokens in chunks of 32
# `Hash` shows one wrong byte of KV, and restarts six times as fast. The real model on two ranks has a test of its own.
LAYOUTS = {
    "one worker": (HASH_RUNNER, 1, 1),
    "two replicas": (GATED_PADDLE_RUNNER, 2, 1),
    "two ranks": (HASH_RUNNER, 1, 2),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def server(request):
    runner, replicas, ranks = LAYOUTS[request.param]
    with Server(
        runner=runner,
        data_parallel_size=replicas,
        tensor_parallel_size=ranks,
        max_num_batched_tokens=32,
        max_restarts=100,
    ) as server:
        server.ranks = ranks
        yield server


def twins(server, salt):
    """The requests, and their undisturbed answers. A salt keeps the twins' blocks from helping."""
    requests = varied_requests(4)
    answers = server.ask_all([(each, fields | {"cache_salt": f"twin {salt}"}) for each, fields in requests])()
    return [(each, fields | {"cache_salt": salt}) for each, fields in requests], answers


def test_killed_while_idle_keeps_the_prefix_cache(server):
    first = server.ask(prompt(200, seed=99))
    for name in [worker["name"] for worker in server.status()["workers"]]:
        restarts = server.child(name)["restarts"]
        server.kill(name)
        server.wait_restarts(name, restarts + 1)
    again = server.ask(prompt(200, seed=99))
    assert again == first
    assert again.cached_tokens == 192


@pytest.mark.parametrize("position", [IN_PREFILL, IN_DECODE], ids=["prefill", "decode"])
def test_killed_in_a_step(server, position):
    for rank in range(server.ranks):
        requests, expected = twins(server, f"{position} {rank}")
        with server.gate(position, rank=rank) as held:
            answers = server.ask_all(requests)
            os.kill(held(), signal.SIGKILL)
        assert answers() == expected
        server.wait_idle()


def test_a_kill_in_decode_computes_no_prompt_token_again(server):
    before = server.total("computed_prompt_tokens"), server.total("generated_tokens")
    with server.gate(IN_DECODE) as held:
        answer = in_background(server.ask, prompt(100, seed=77), max_tokens=60)
        os.kill(held(), signal.SIGKILL)
    assert len(answer.result().token_ids) == 60
    assert (server.total("computed_prompt_tokens"), server.total("generated_tokens")) == (
        before[0] + 100,
        before[1] + 60,
    )
    server.wait_idle()


def test_killed_during_its_own_restart(server):
    requests, expected = twins(server, "twice")
    with server.gate(IN_DECODE) as held:
        answers = server.ask_all(requests)
        first = held()
        os.kill(first, signal.SIGSTOP)
    with server.gate(place="load") as held:
        os.kill(first, signal.SIGKILL)
        os.kill(held(), signal.SIGKILL)
    assert answers() == expected
    server.wait_idle()


def test_the_cache_manager_is_killed(server):
    requests, expected = twins(server, "manager")
    with server.gate(IN_DECODE) as held:
        answers = server.ask_all(requests)
        held()
        server.kill("cache-mixed")
        assert answers() == expected
    server.wait_idle()
    assert server.child("cache-mixed")["restarts"] == 1


def test_a_stop_string_that_spans_the_kill(server):
    whole = server.ask(prompt(100, seed=5), max_tokens=60, logit_bias={str(token): 50 for token in range(71, 97)})
    fields = {"max_tokens": 60, "logit_bias": {str(token): 50 for token in range(71, 97)}}
    fields["stop"] = whole.choices[0]["text"][10:45]
    expected = server.ask(prompt(100, seed=5), **fields)
    assert expected.choices[0]["finish_reason"] == "stop"
    with server.gate(100 + len(expected.token_ids) - 5) as held:
        answer = in_background(server.ask, prompt(100, seed=5), **fields)
        os.kill(held(), signal.SIGKILL)
    assert answer.result() == expected
    server.wait_idle()


def test_the_real_model_resumes_on_its_own_restarted_ranks():
    with Server(runner=GATED_PADDLE_RUNNER, tensor_parallel_size=2, max_num_batched_tokens=32, spares=False) as server:
        requests, expected = twins(server, "real")
        with server.gate(IN_PREFILL, rank=1) as held:
            answers = server.ask_all(requests)
            first = held()
            os.kill(first, signal.SIGSTOP)  # so that the next gate is in place before any request goes on
        with server.gate(IN_DECODE) as held:
            os.kill(first, signal.SIGKILL)
            os.kill(held(), signal.SIGKILL)
        assert answers() == expected
        server.wait_idle()


def test_requests_wait_for_a_restart_and_their_streams_get_comments():
    with Server(runner=HASH_RUNNER, spares=False) as server:
        expected, watched = server.ask(prompt(20)), Answer()
        assert server.status()["spares"] == []
        with server.gate(place="load") as held:
            server.kill("mixed-0.0")
            held()
            answer = in_background(server.ask, prompt(20), into=watched)
            wait_for(lambda: watched.comments, "an SSE comment")
            assert server.status()["state"] == "degraded"
        assert answer.result() == expected


def test_a_request_waits_only_until_a_deadline():
    with Server(runner=HASH_RUNNER, startup_timeout=6) as server, server.gate(place="load") as held:
        server.kill("mixed-0.0")
        stuck = held()
        os.kill(stuck, signal.SIGSTOP)
        server.set("load_error", "no memory")
        with pytest.raises(RequestFailed, match="No replica has been ready for 6 s"):
            server.ask(prompt(20))


def test_a_spare_takes_over_and_is_replaced():
    with Server(runner=HASH_RUNNER, tensor_parallel_size=2) as server:

        def ready_spares():
            spares = {spare["pid"] for spare in server.status()["spares"] if spare["state"] == "ready"}
            return len(spares) == 2 and spares

        spares = wait_for(ready_spares, "spares")
        server.kill("mixed-0.1")
        server.wait_restarts("mixed-0.1", 1)
        assert {worker["pid"] for worker in server.status()["workers"]} == spares
        assert wait_for(ready_spares, "new spares").isdisjoint(spares)


def test_a_restart_uses_the_weights_that_the_cluster_started_with(tmp_path):
    model = shutil.copytree(TINY, tmp_path / "model")
    with Server(model) as server:
        expected = server.ask(prompt(20))
        shutil.rmtree(model)
        server.kill("mixed-0.0")
        server.wait_restarts("mixed-0.0", 1)
        assert server.ask(prompt(20)) == expected


def test_a_runner_that_reads_the_files_again_refuses_new_weights(tmp_path):
    model = shutil.copytree(TINY, tmp_path / "model")
    with Server(model, runner=HASH_RUNNER, max_restarts=1) as server:
        (model / "model.safetensors").write_bytes(b"a fine-tune")
        server.kill("mixed-0.0")
        assert server.wait_exit() == 1
        assert "changed after the cluster started" in server.log
