"""The controller or a front end dies, or hangs."""

import os
import signal
import socket

import httpx
import psutil
import pytest

from tests.cluster.harness import HASH_RUNNER, Server, in_background, prompt, wait_for
from tests.cluster.test_resume import twins

BLOCK_SIZE = 16


@pytest.fixture(scope="module")
def server():
    settings = {"max_num_batched_tokens": 32, "block_size": BLOCK_SIZE, "hang_timeout": 2, "max_restarts": 100}
    with Server(runner=HASH_RUNNER, prefill=1, decode=1, api_server_count=2, **settings) as server:
        wait_for(lambda: all(each["state"] == "ready" for each in server.status()["front_ends"]), "both front ends")
        yield server


def children(server):
    status = server.status()
    return {each["name"]: each["pid"] for each in status["workers"] + status["cache_managers"]}


@pytest.mark.parametrize(
    ("position", "number"),
    [(40, signal.SIGKILL), (130, signal.SIGKILL), (130, signal.SIGSTOP)],
    ids=["killed in prefill", "killed in decode", "hung"],
)
def test_no_client_and_no_worker_can_tell_that_the_controller_died(server, position, number):
    requests, expected = twins(server, f"{position} {number}")
    before, controller = children(server), server.status()["controller"]
    with server.gate(position) as held:
        answers = server.ask_all(requests)
        held()
        os.kill(controller["pid"], number)
    assert answers() == expected
    server.wait_idle()
    assert children(server) == before
    assert server.status()["controller"]["restarts"] == controller["restarts"] + 1


def test_a_worker_that_dies_while_the_controller_hangs_is_replaced(server):
    requests, expected = twins(server, "both")
    restarts, controller = server.child("decode-0.0")["restarts"], server.status()["controller"]["pid"]
    with server.gate(130) as held:
        answers = server.ask_all(requests)
        worker = held()
        os.kill(controller, signal.SIGSTOP)
        os.kill(worker, signal.SIGKILL)
    assert answers() == expected
    server.wait_idle()
    assert server.child("decode-0.0")["restarts"] == restarts + 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_front_end_takes_only_its_own_connections_with_it(server, number):
    request = {"prompt": prompt(100), "max_tokens": 60}
    expected, pids = server.ask(**request), [each["pid"] for each in server.status()["front_ends"]]
    victim, survivor = map(psutil.Process, pids)
    with server.gate(130) as held:
        victim.suspend()  # So that each request goes to the front end that is meant.
        keeping = in_background(server.ask, **request)
        held()
        victim.resume()
        survivor.suspend()
        with server.stream(**request) as doomed:
            survivor.resume()
            victim.send_signal(number)
            with pytest.raises(httpx.TransportError):
                doomed.read()
        socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))).close()
    assert keeping.result() == expected
    server.wait_idle()
    wait_for(lambda: all(each["state"] == "ready" for each in server.status()["front_ends"]), "its successor")
    assert [each["pid"] in pids for each in server.status()["front_ends"]] == [False, True]


def test_a_request_waits_at_the_port_while_no_front_end_runs(server):
    expected = server.ask(prompt(20))
    for each in server.status()["front_ends"]:
        psutil.Process(each["pid"]).kill()
    wait_for(lambda: server.log.count("frontend-1 was killed by SIGKILL"), "the deaths")
    assert server.ask(prompt(20)) == expected


@pytest.mark.heavy
def test_a_front_end_that_never_finishes_loading_fails_the_start(tmp_path):
    stall = "import sys, time\nif 'launcher.frontend' in sys.orig_argv:\n    time.sleep(600)\n"
    (tmp_path / "sitecustomize.py").write_text(stall)
    with Server(runner=HASH_RUNNER, wait=False, startup_timeout=30, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.wait_exit() == 1
        assert "Start-up failed: frontend-0 hung: it had not loaded the tokenizer after 30 s" in server.log
