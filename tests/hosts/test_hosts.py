import itertools
import re

import pytest

from tests.cluster.harness import (
    HASH_RUNNER,
    HTTP,
    Server,
    assert_conforms,
    is_alive,
    prompt,
    varied_requests,
    wait_for,
)
from tests.hosts.network import TOKEN, Joined, can_isolate, join_port, machines

KV_PORT = 7100


def nodes(server, kind="workers"):
    return {each["name"]: each["node"] for each in server.status()[kind]}


def events(server, kind):
    return [each["text"] for each in server.status()["events"] if each["kind"] == kind]


def peer_bytes(server):
    return next(tier["read_bytes"] for tier in server.status()["tiers"] if tier["tier"] == "peer")


def test_prefill_on_one_host_and_decode_on_another_give_the_reference_answers():
    settings = {"prefill": 1, "decode": 1, "min_remote_prefill_tokens": 0, "spares": False}
    with (
        machines(2) as (first, second),
        Server(wait=False, env=TOKEN, listen=f"[{first.ipv6}]:0", nnodes=2, **settings) as server,
        Joined(second, server, f"[{first.ipv6}]:{join_port(server)}", splitwise_role="Decode", name="b") as agent,
    ):
        server.wait_started()
        assert nodes(server)["decode-0.0"] == nodes(server, "cache_managers")["cache-decode@b"] == "b"
        assert_conforms(server.url, "tiny-llama")
        assert server.total("computed_prompt_tokens", "decode") == 0
        wait_for(lambda: peer_bytes(server), "the hand-offs to be counted")
        assert server.run("stop").returncode == 0
        assert (server.wait_exit(), agent.wait_exit()) == (0, 0)


@pytest.fixture(scope="module")
def split():
    """Prefill is on the launcher's host, and decode waits for another. The answers are those of an undisturbed run."""
    settings = {"runner": HASH_RUNNER, "prefill": 1, "decode": 1, "device_ids": 0, "host_timeout": 3, "spares": False}
    settings["cache_transfer_port"] = KV_PORT if can_isolate() else 0
    with (
        machines(2) as (first, second),
        Server(wait=False, env=TOKEN, listen="0.0.0.0:0", nnodes=2, **settings) as server,
    ):
        address = f"{first.ip}:{join_port(server)}"
        with Joined(second, server, address, name="b"):
            server.wait_started()
            answers = server.ask_all(varied_requests(8))()
            assert server.total("computed_prompt_tokens", "decode") == 0
        yield server, second, address, answers


def under_load(server):
    """Fresh prompts' answers, of which the first to pass position 130 waits at the gate."""
    salt = str(len(server.log))
    return server.ask_all([(tokens, fields | {"cache_salt": salt}) for tokens, fields in varied_requests(8)])


@pytest.fixture
def agent(split):
    server, second, address, _ = split
    wait_for(lambda: len(server.status()["hosts"]) == 1, "the last host to be lost")
    with Joined(second, server, address, name="b") as joined:
        wait_for(lambda: "b" in nodes(server).values(), "the host to join")
        server.wait_state("ready")
        yield joined


def test_a_host_is_killed_under_load(split, agent):
    server, _, _, answers = split
    with server.gate(130) as held:
        results = under_load(server)
        worker = held()
        assert worker == server.child("decode-0.0")["pid"]
        agent.process.kill()
        assert results() == answers
    wait_for(lambda: not is_alive(worker), "the worker to end with its agent")
    status = server.status()
    assert (status["state"], status["missing_replicas"]) == ("degraded", 1)
    assert "host b is lost" in events(server, "lost")[-1]


@pytest.mark.skipif(not can_isolate(), reason="cutting a link needs network namespaces")
def test_a_link_is_cut_and_healed_under_load(split, agent):
    server, second, _, answers = split
    with server.gate(130) as held:
        results = under_load(server)
        worker = held()
        with second.cut_off():
            assert results() == answers
            assert "silent" in events(server, "lost")[-1]
            wait_for(lambda: "not joined" in agent.log, "the agent to notice")
            assert is_alive(worker)  # For all that it knows, the first host is being replaced.
    wait_for(lambda: not is_alive(worker), "the worker that was given up as lost to be ended")
    server.wait_state("ready")
    before = server.total("generated_tokens", "decode")
    assert under_load(server)() == answers
    assert server.total("generated_tokens", "decode") > before
    server.wait_idle()


@pytest.mark.skipif(not can_isolate(), reason="a firewall needs network namespaces")
def test_a_hand_off_that_a_firewall_stalls_is_computed_instead(split, agent):
    server, second, _, answers = split
    (tokens, fields), before = varied_requests(1)[0], server.total("computed_prompt_tokens", "decode")
    with second.cut_off(f"tcp dport {KV_PORT}"):
        assert server.ask(tokens, **fields, cache_salt="firewall") == answers[0]
    assert server.total("computed_prompt_tokens", "decode") - before == len(tokens)

    def blocked():
        return [source for manager in server.status()["cache_managers"] for source in manager["blocked_links"]]

    assert blocked() == ["prefill-0"] and "gets no KV from prefill-0" in server.run("status").stdout
    assert re.search(r'^paddock:kv_links_blocked{.*role="decode"} 1', HTTP.get(f"{server.url}/metrics").text, re.M)
    salts = map(str, itertools.count())
    wait_for(lambda: server.ask(tokens, **fields, cache_salt=next(salts)) and not blocked(), "the link to clear")
    kinds = [event["kind"] for event in server.status()["events"] if event["kind"].startswith("link")]
    assert kinds[-2:] == ["link_blocked", "link_cleared"]


def test_a_remote_worker_dies_and_then_its_host_leaves(split, agent):
    server, _, _, answers = split
    with server.gate(130) as held:
        results = under_load(server)
        held()
        server.kill("decode-0.0", 11)
        assert results() == answers
    assert "SIGSEGV" in server.child("decode-0.0")["last_exit"]["cause"]
    assert "Segmentation fault" in server.run("logs", "decode-0.0").stdout
    server.wait_state("ready")
    with server.gate(130) as held:
        results = under_load(server)
        held()
        agent.process.terminate()
        wait_for(lambda: server.child("decode-0.0")["state"] == "draining", "the host to drain")
    assert results() == answers
    assert agent.wait_exit() == 0
    assert "host b has left" in events(server, "left")


def test_a_launcher_without_devices_grows_with_late_hosts_which_lend_their_prefixes():
    settings = {"runner": HASH_RUNNER, "device_ids": "none", "spares": False, "block_size": 16}
    with (
        machines(3) as (first, second, third),
        Server(wait=False, env=TOKEN, listen=f"{first.ip}:0", **settings) as server,
    ):
        address, tokens = f"{first.ip}:{join_port(server)}", prompt(200)
        with Joined(second, server, address, name="same"):
            server.wait_started()
            answer = server.ask(tokens)
            with Joined(third, server, address, name="same", advertise_address=third.ip):
                wait_for(lambda: len(nodes(server)) == 2, "a second replica")
                server.wait_state("ready")
                assert nodes(server) == {"mixed-0.0": "same", "mixed-1.0": "same-2"}
                with server.gate() as held:  # The holder gets too busy to be chosen.
                    results = server.ask_all([(tokens, {})] * 6)
                    held()
                    wait_for(lambda: server.child("mixed-1.0")["generated_tokens"], "the other host to serve")
                assert results() == [answer] * 6
                assert server.child("mixed-1.0")["computed_prompt_tokens"] < 100
                assert server.run("scale", "--data-parallel-size", 3).returncode == 0
                assert server.ask(tokens) == answer
