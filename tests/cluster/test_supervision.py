"""Hangs, poison requests, the restart budget, and failures that explain themselves."""

import os
import shutil
import signal
import time

import pytest

from tests.cluster.harness import (
    HASH_RUNNER,
    HTTP,
    TINY,
    RequestFailed,
    Server,
    children,
    in_background,
    paddock,
    prompt,
    varied_requests,
    wait_for,
)
from tests.cluster.runners import CRASH_TOKEN, NAN_TOKEN, RAISE_TOKEN

HANG_TIMEOUT_S = 2


@pytest.fixture(scope="module")
def pair():
    with Server(runner=HASH_RUNNER, tensor_parallel_size=2, hang_timeout=HANG_TIMEOUT_S, max_restarts=100) as server:
        yield server


def test_a_rank_that_waits_in_an_idle_replica_is_not_shown_as_silent(pair):
    idle_from_s = pair.child("mixed-0.1")["uptime_s"]

    def is_lively_after_a_while():
        rank = pair.child("mixed-0.1")
        return rank["uptime_s"] > idle_from_s + 2 and rank["silent_s"] < 1

    wait_for(is_lively_after_a_while, "the waiting rank to show progress")


@pytest.mark.parametrize(("manner", "rank"), [("stopped", 0), ("stopped", 1), ("spinning", 1), ("deadlocked", 0)])
def test_a_hung_rank_is_blamed_and_replaced(pair, manner, rank):
    expected, logged = pair.ask(prompt(50)), len(pair.log)
    with pair.gate(60, rank=rank, manner=manner) as held:
        answer = in_background(pair.ask, prompt(50))
        if manner == "stopped":
            os.kill(held(), signal.SIGSTOP)
        assert answer.result() == expected
    log = pair.log[logged:]
    assert f"worker mixed-0.{rank} (rank {rank} on cpu:{rank}) hung" in log
    assert log.count(" hung") == 1
    assert "in wait_at_gate" in log, "its Python stack is in the log"
    pair.wait_idle()


def test_a_hung_cache_manager_is_replaced(pair):
    expected = pair.ask(prompt(50))
    pair.kill("cache-mixed", signal.SIGSTOP)
    assert pair.ask(prompt(50)) == expected
    assert "the cache manager of the mixed role hung" in pair.log
    pair.wait_idle()


def test_a_stopped_spare_does_not_hold_up_a_restart(pair):
    for spare in wait_for(lambda: pair.status()["spares"], "spares"):
        os.kill(spare["pid"], signal.SIGSTOP)
    restarts = pair.child("mixed-0.0")["restarts"]
    pair.kill("mixed-0.0")
    pair.wait_restarts("mixed-0.0", restarts + 1)
    assert len(pair.ask(prompt(5)).token_ids) == 24


def test_a_long_step_a_slow_load_and_a_suspended_cluster_are_not_hangs():
    # Here the passing of time is the very thing under test.
    server = Server(runner=HASH_RUNNER, tensor_parallel_size=2, hang_timeout=HANG_TIMEOUT_S, wait=False)
    with server.gate(place="load") as held:
        server.__enter__()
        held()
        time.sleep(HANG_TIMEOUT_S + 0.5)
    try:
        server.wait_started()
        with server.gate(10, rank=1) as held:
            answer = in_background(server.ask, prompt(50))
            held()
            time.sleep(HANG_TIMEOUT_S + 0.5)
        answer.result()
        status = server.status()
        pids = [server.process.pid, *(each["pid"] for each in children(status))]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(HANG_TIMEOUT_S + 0.5)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        server.ask(prompt(50))
        assert "hung" not in server.log
        assert server.total("restarts") == 0
    finally:
        server.__exit__(None)


@pytest.mark.parametrize(("token", "cause"), [(CRASH_TOKEN, "SIGSEGV"), (RAISE_TOKEN, "cannot bear")])
def test_a_poison_request_fails_alone_and_spends_no_budget(token, cause):
    with Server(runner=HASH_RUNNER, max_restarts=1) as server:
        requests = varied_requests(8, max_tokens=200)
        expected = server.ask_all(requests)()
        with server.gate(110) as held:
            answers = server.ask_all(requests)
            held()
            poison = in_background(server.ask, [*prompt(30), token])
            wait_for(lambda: server.total("running") == 11, "all to be placed")
        with pytest.raises(RequestFailed, match=f"crashes every worker.*{cause}"):
            poison.result()
        assert answers() == expected
        server.wait_idle()
        restarts = server.total("restarts")
        assert restarts <= 5
        server.kill("mixed-0.0")
        server.wait_restarts("mixed-0.0", restarts + 1)


def test_logits_that_are_not_finite_fail_one_request_and_its_blocks_go():
    with Server(runner=HASH_RUNNER, max_num_batched_tokens=64) as server:
        with pytest.raises(RequestFailed, match="not finite"):
            server.ask([*prompt(200), NAN_TOKEN])
        server.wait_idle()
        assert server.pools()[0]["cached_blocks"] == 0
        requests = varied_requests(4)
        expected, answers = server.ask_all(requests)(), server.ask_all(requests)
        with pytest.raises(RequestFailed, match="not finite"):
            server.ask([NAN_TOKEN])
        assert answers() == expected
        assert server.total("restarts") == 0


def test_a_replica_is_given_up_brought_back_and_the_last_one_ends_the_cluster():
    def give_up(server, name):
        restarts = server.child(name)["restarts"]
        server.kill(name)
        wait_for(lambda: (now := server.child(name))["restarts"] > restarts and now["state"] == "ready")
        server.kill(name)

    with Server(runner=HASH_RUNNER, data_parallel_size=2, max_restarts=1) as server:
        expected = server.ask(prompt(20))
        give_up(server, "mixed-0.0")
        wait_for(lambda: server.child("mixed-0.0")["state"] == "failed")
        shown = server.run("status")
        assert shown.returncode == 1 and "degraded" in shown.stdout and "SIGKILL" in shown.stdout
        assert HTTP.get(f"{server.url}/health").status_code == 200
        assert server.ask(prompt(20)) == expected

        assert server.run("restart", "mixed-0").returncode == 0
        assert server.status()["state"] == "ready"

        give_up(server, "mixed-1.0")
        wait_for(lambda: server.child("mixed-1.0")["state"] == "failed")
        server.set("load_error", "no memory")
        server.kill("mixed-0.0")
        assert server.wait_exit() == 1
        assert server.log.splitlines()[-1].endswith("worker mixed-1.0 (rank 0 on cpu:1) was killed by SIGKILL.")


def test_running_out_of_memory_at_start_up_ends_the_cluster():
    server = Server(runner=HASH_RUNNER, wait=False)
    server.set("load_error", "cannot allocate 9 TiB")
    with server:
        assert server.wait_exit() == 1
        assert "raised MemoryError: cannot allocate 9 TiB" in server.log.splitlines()[-1]
        assert "    | Traceback" in server.log or "    |   File" in server.log, "its last log lines are quoted"


def test_the_start_up_timeout_ends_the_cluster():
    server = Server(runner=HASH_RUNNER, startup_timeout=1, wait=False)
    server.set("gate", {"place": "load", "position": 0, "rank": 0, "manner": "patient"})
    with server:
        assert server.wait_exit() == 1
        assert "--startup-timeout (1 s): if the weights were still loading, raise it" in server.log.splitlines()[-1]


def test_a_runner_that_cannot_be_imported_ends_the_cluster():
    result = paddock("serve", TINY, "--port=0", "--runner=no_such_module:Runner")
    assert result.returncode == 1
    assert "No module named 'no_such_module'" in result.stderr.splitlines()[-1]


def test_bad_weights_end_the_cluster(tmp_path):
    weights = shutil.copytree(TINY, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(b"\xff" * weights.stat().st_size)
    result = paddock("serve", weights.parent, "--port=0")
    assert result.returncode == 1
    assert "model.safetensors is corrupt" in result.stderr.splitlines()[-1]
