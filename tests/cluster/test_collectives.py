"""Ranks that meet and reduce as they do on cards, on the CPU."""

import errno
import socket
from types import SimpleNamespace

import pytest

from tests.cluster.harness import Server, assert_conforms, prompt
from worker import trials
from worker.collectives import _agree_on_port


@pytest.fixture(scope="module")
def server():
    runner = "tests.cluster.collective_runner:CollectiveRunner"
    with Server(runner=runner, tensor_parallel_size=2, max_num_seqs=2) as server:
        yield server


def test_the_ranks_give_the_reference_answers_from_graphs(server):
    assert_conforms(server.url, "tiny-llama")
    assert "replayed a graph of 1 rows" in server.log


def test_a_device_error_replaces_the_replica_which_meets_and_captures_again(server):
    expected, before = server.ask(prompt(40), cache_salt="twin"), server.child("mixed-0.1")
    replays = server.log.count("replayed a graph of 1 rows")
    with server.gate(50, rank=1) as held:
        answers = server.ask_all([(prompt(40), {})])
        held()
        server.set("device_error", True)
    assert answers() == [expected]
    after = server.child("mixed-0.1")
    assert after["pid"] != before["pid"] and after["restarts"] == before["restarts"] + 1
    assert "CUDA error(700)" in server.log
    assert server.log.count("replayed a graph of 1 rows") > replays


def test_the_rendezvous_port_is_held_from_the_moment_it_is_chosen():
    with socket.socket() as reservation, socket.socket() as rival:
        port = _agree_on_port(reservation, SimpleNamespace(rank=0, all_reduce=lambda _: None))
        with pytest.raises(OSError) as refusal:
            rival.bind(("127.0.0.1", port))
    assert refusal.value.errno == errno.EADDRINUSE


@pytest.mark.heavy
def test_the_all_reduce_trial_passes_and_names_a_rank_that_fails():
    assert trials.all_reduce(["cpu:0", "cpu:1", "cpu:2"]) == "3 ranks summed 4 MiB exactly"
    with pytest.raises(RuntimeError, match=r"rank on xpu:7 ended.*cannot use xpu:7"):
        trials.all_reduce(["cpu:0", "xpu:7"])
