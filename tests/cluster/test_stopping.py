"""Draining, rolling restarts, and the launcher's own death."""

import os
import signal

import psutil
import pytest

from tests.cluster.harness import (
    HASH_RUNNER,
    HTTP,
    RequestFailed,
    Server,
    in_background,
    is_alive,
    prompt,
    varied_requests,
    wait_for,
)


def children(server):
    return [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "paddock stop"])
def test_a_stop_drains(how):
    with Server(runner=HASH_RUNNER) as server:
        expected = server.ask(prompt(20))
        with server.gate(30) as held:
            answer = in_background(server.ask, prompt(20))
            held()
            pids = children(server)
            if how == "paddock stop":
                command = in_background(server.run, "stop")
            else:
                command = server.process.send_signal(signal.Signals[how])
            server.wait_state("draining")
            assert HTTP.get(f"{server.url}/health").status_code == 503
            assert HTTP.get(f"{server.url}/ping").status_code == 200
            with pytest.raises(RequestFailed, match=r"503.*draining"):
                server.ask(prompt(20))
        assert answer.result() == expected
        assert server.wait_exit() == 0
        assert command is None or command.result().returncode == 0
        assert not any(map(is_alive, pids))


@pytest.mark.parametrize(("signals", "drain_timeout"), [(2, 1000), (1, 0.2)], ids=["second signal", "drain timeout"])
def test_a_drain_is_cut_short(signals, drain_timeout):
    with Server(runner=HASH_RUNNER, drain_timeout=drain_timeout, spares=False) as server, server.gate(30) as held:
        answer = in_background(server.ask, prompt(20))
        held()
        server.process.terminate()
        if signals == 2:
            server.wait_state("draining")
            server.process.terminate()
        with pytest.raises(RequestFailed, match="stopped before this request had finished"):
            answer.result()
        assert server.wait_exit() == 0


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
@pytest.mark.parametrize("stage", ["spawning", "loading"])
def test_a_signal_during_start_up_leaves_nothing(stage, number, status):
    server = Server(runner=HASH_RUNNER, tensor_parallel_size=2, wait=False)
    server.set("gate", {"place": "load", "position": 0, "rank": 1, "manner": "patient"})
    with server:
        if stage == "loading":
            wait_for((server.control / "held").is_symlink, "a worker to load")
        pids = wait_for(lambda: children(server), "a child")
        server.process.send_signal(number)
        assert server.wait_exit() == status
        wait_for(lambda: not any(map(is_alive, pids)), "the children to end")


def test_nothing_outlives_a_killed_launcher_and_its_port_is_free():
    with Server(runner=HASH_RUNNER, data_parallel_size=2, num_cpu_blocks=8) as server, server.gate(30) as held:
        answer = in_background(server.ask, prompt(20))
        os.kill(held(), signal.SIGSTOP)
        server.kill("cache-mixed", signal.SIGSTOP)
        wait_for(lambda: (status := server.status())["spares"] and status["controller"]["spare"], "the spares")
        pids, port = children(server), server.url.rpartition(":")[2]
        assert len(pids) == 7  # two workers, their cache manager, a front end, the controller, and two spares
        server.process.kill()
        wait_for(lambda: not any(map(is_alive, pids)), "the children to end")  # KV memory goes with its last user.
        assert answer.exception()
    with Server(runner=HASH_RUNNER, port=port) as again:
        assert len(again.ask(prompt(20)).token_ids) == 24


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_rolling_restart_under_load_fails_and_recomputes_nothing(replicas):
    with Server(runner=HASH_RUNNER, data_parallel_size=replicas, max_restarts=0) as server:
        requests = varied_requests(8, prompt_len=20, max_tokens=300)
        expected = server.ask_all(requests)()
        pids, computed = {each["pid"] for each in server.status()["workers"]}, server.total("computed_prompt_tokens")
        restart, rounds = in_background(server.run, "restart"), 0
        while not restart.done():
            assert server.ask_all(requests)() == expected
            rounds += 1
        assert restart.result().returncode == 0
        assert pids.isdisjoint(each["pid"] for each in server.status()["workers"])
        assert server.total("computed_prompt_tokens") == computed * (rounds + 1)
        server.wait_idle()
        unknown = server.run("restart", "mixed-9")
        assert unknown.returncode == 2 and "mixed-0" in unknown.stderr
