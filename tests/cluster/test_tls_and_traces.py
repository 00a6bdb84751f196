"""A cluster that serves over TLS, and sends traces to a collector."""

import itertools
import json
import os
import re
import shutil
import signal
import ssl

import httpx
import pytest

from launcher import Cluster
from launcher.client.calls import ClusterError, call
from tests.certificates import make_certificate
from tests.cluster import harness
from tests.cluster.harness import DEADLINE_S, HASH_RUNNER, TINY, Server, in_background, paddock, prompt, wait_for
from tests.hosts.network import TOKEN, Joined, Machine, join_port
from tests.otlp_receiver import ERROR, attributes, receiving, traceparent

NUMBERS = itertools.count(1)
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls") / "own", "DNS:localhost")


@pytest.fixture(scope="module")
def client(files):
    """The harness and the commands trust the certificate too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(files[0]))
        limits = httpx.Limits(max_keepalive_connections=0)
        client = httpx.Client(verify=ssl.create_default_context(), timeout=DEADLINE_S, trust_env=False, limits=limits)
        patch.setattr(harness, "HTTP", client)
        yield client


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(files, client, receiver, tmp_path_factory):
    """Its certificate is deleted and its key replaced, as soon as it has started."""
    certfile, keyfile = (shutil.copy(each, tmp_path_factory.mktemp("copy")) for each in files)
    settings = {"ssl_certfile": certfile, "ssl_keyfile": keyfile, "otlp_traces_endpoint": receiver.url}
    settings |= {"runner": HASH_RUNNER, "prefill": 1, "decode": 1, "spares": False, "listen": "127.0.0.1:0"}
    with Server(env=TOKEN | PROMPTLY, **settings) as server:
        os.unlink(certfile)
        shutil.copy(make_certificate(tmp_path_factory.mktemp("new") / "new")[1], keyfile)
        yield server


def ask(client, url, **fields):
    """Returns the trace's number, and the reply."""
    body = {"prompt": prompt(40, number := next(NUMBERS)), "max_tokens": 20, "ignore_eos": True} | fields
    return number, client.post(
        f"{url}/v1/completions", json=body, headers=traceparent(number)
    ).raise_for_status().json()


def course(stages):
    return [(span.name, attributes(span).get("paddock.replica")) for span in stages]


BEGINNING = [("queue", None), ("prefill", "prefill-0"), ("hand-off", "decode-0"), ("decode", "decode-0")]


def test_a_trace_follows_a_request_through_a_hand_off_and_a_kill(server, client, receiver):
    with server.gate(50) as held:
        asking = in_background(ask, client, server.url)
        os.kill(held(), signal.SIGKILL)
    number, reply = asking.result(DEADLINE_S)
    request, stages = receiver.trace(number)
    assert course(stages)[:5] == [*BEGINNING, ("crash", "decode-0")]
    assert {span.name for span in stages[5:]} == {"decode"}
    assert attributes(stages[2]).items() >= {"paddock.source_replica": "prefill-0", "paddock.kv_tokens": 40}.items()
    assert (stages[4].status.code, request.status.code) == (ERROR, 0)
    assert all(one.end_time_unix_nano == two.start_time_unix_nano for one, two in itertools.pairwise(stages))
    assert request.start_time_unix_nano < stages[0].start_time_unix_nano
    assert stages[-1].end_time_unix_nano < request.end_time_unix_nano
    assert (request.name, attributes(request)["gen_ai.response.id"]) == ("text_completion m", reply["id"])
    lines = call(server.url, f"/v1/cluster/logs?request={reply['id']}", None, key=None, timeout_s=DEADLINE_S)["lines"]
    assert "handed off from prefill-0, with the KV of 40 of 41 tokens" in [line["text"] for line in lines]
    server.wait_state("ready")


def test_a_front_end_restarts_without_the_files(server, client):
    assert re.fullmatch(r"https://localhost:\d+", server.url)
    [front_end] = server.status()["front_ends"]
    os.kill(front_end["pid"], signal.SIGKILL)
    wait_for(lambda: "frontend-0 was killed" in server.log)
    assert ask(client, server.url)[1]["usage"]["completion_tokens"] == 20


def test_only_a_page_of_the_same_scheme_may_control_the_cluster(server, client):
    def restart(origin):
        return client.post(f"{server.url}/v1/cluster/restart", json={"name": "none"}, headers={"origin": origin})

    assert restart(server.url).status_code == 400
    assert restart(server.url.replace("https", "http")).status_code == 403


def test_a_command_says_why_it_cannot_connect(server, monkeypatch):
    def failure(url):
        with pytest.raises(ClusterError) as raised:
            call(url, "/ping", None, key=None, timeout_s=DEADLINE_S)
        return str(raised.value)

    assert "begins with https://" in failure(server.url.replace("https", "http"))
    assert "a name that its certificate has" in failure(server.url.replace("localhost", "127.0.0.1"))
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "set SSL_CERT_FILE" in failure(server.url)


@pytest.mark.heavy
def test_a_trace_shows_a_move_and_the_controllers_death(server, client, receiver):
    with server.gate(50) as held:
        asking = in_background(ask, client, server.url)
        held()
        os.kill(server.status()["controller"]["pid"], signal.SIGKILL)
        wait_for(lambda: (now := server.status()["controller"])["restarts"] and now["state"] == "ready")
    _, stages = receiver.trace(asking.result(DEADLINE_S)[0])
    assert course(stages) == [*BEGINNING, ("crash", None), ("decode", "decode-0")]

    with server.gate(50) as held:
        asking = in_background(ask, client, server.url, max_tokens=100)
        held()
        restarting = in_background(server.run, "restart", "decode-0")
        wait_for(lambda: "asked to move" in client.get(f"{server.url}/v1/cluster/logs").text)
    _, stages = receiver.trace(asking.result(DEADLINE_S)[0])
    assert course(stages)[:5] == [*BEGINNING, ("move", "decode-0")] and stages[-1].name == "decode"
    assert restarting.result(DEADLINE_S).returncode == 0


@pytest.mark.heavy
def test_a_joined_host_has_a_certificate_of_its_own_and_sends_traces(server, receiver, tmp_path):
    certfile, keyfile = make_certificate(tmp_path / "joined")
    here, address = Machine("127.0.0.1", "::1", []), f"127.0.0.1:{join_port(server)}"
    trusting = httpx.Client(verify=ssl.create_default_context(cafile=certfile), timeout=DEADLINE_S, trust_env=False)
    for settings, scheme in [({"ssl_certfile": certfile, "ssl_keyfile": keyfile}, "https"), ({}, "http")]:
        with Joined(here, server, address, env=PROMPTLY, port=0, **settings) as agent:
            url = wait_for(lambda: re.search(r"serving clients at (\S+)", agent.log))[1]
            number, _ = ask(trusting, url)
            assert url.startswith(f"{scheme}://127.0.0.1:") and receiver.trace(number)[1][0].name == "queue"


@pytest.mark.heavy
def test_the_commands_reach_a_locked_cluster_as_its_owner(files, client, tmp_path, monkeypatch):
    monkeypatch.setenv("PADDOCK_TEST_CONTROL", str(tmp_path))
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 2}}
    (tmp_path / "in").write_text(json.dumps(line))
    bench = ["bench", "--requests=2", "--prompt-tokens=8", "--output-tokens=2"]
    batch = ["run-batch", "-i", tmp_path / "in", "-o", tmp_path / "out"]
    settings = {"ssl_certfile": files[0], "ssl_keyfile": files[1], "api_key": "key", "runner": HASH_RUNNER}
    with Cluster(TINY, spares=False, **settings) as cluster:
        assert cluster.generate("a", max_tokens=8, temperature=0)
        assert "<html" in client.get(cluster.url).text and client.get(f"{cluster.url}/v1/cluster").status_code == 401
        for words in (bench, batch):
            doubting = paddock(*words, "--url", cluster.url, env={"SSL_CERT_FILE": os.devnull})
            plain = paddock(*bench, "--url", cluster.url.replace("https", "http"))
            assert "set SSL_CERT_FILE" in doubting.stderr and "begins with https://" in plain.stderr
        for words in (["status"], ["logs"], ["restart"], ["scale", "--data-parallel-size=2"], bench, batch, ["stop"]):
            done = paddock(*words, "--url", cluster.url)
            assert done.returncode == 0, done.stderr


def test_a_stop_lets_an_answer_end_and_sends_its_trace(server, client, receiver):
    with server.gate(50) as held:
        asking = in_background(ask, client, server.url)
        held()
        server.process.terminate()
        server.wait_state("draining")
    number, reply = asking.result(DEADLINE_S)
    assert server.wait_exit() == 0 and reply["usage"]["completion_tokens"] == 20
    assert course(receiver.trace(number)[1]) == BEGINNING and "Traceback" not in server.log
