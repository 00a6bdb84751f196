"""Tenants over two front ends. The simulation has the sharing itself, step by step."""

import json
import os
import re
import signal

import pytest

from tests.cluster.harness import HASH_RUNNER, HTTP, Server, in_background, prompt, wait_for
from tests.hosts.network import TOKEN, Joined, Machine, join_port

FILE = """\
version: 1
tenants:
  chat: {keys: secret-chat, weight: 2}
  batch: {keys: secret-batch, max_concurrency: 2}
"""
HELLO = [{"role": "user", "content": "Hello"}]


class Guarded(Server):
    def status(self):
        return self.call("secret-plain", "/v1/cluster").raise_for_status().json()

    def call(self, key, path, body=None, url=None):
        return HTTP.request("POST" if body else "GET", (url or self.url) + path, json=body, headers={"x-api-key": key})

    def complete(self, key, tokens, url=None, **fields):
        body = {"prompt": tokens, "max_tokens": 8, "temperature": 1, "seed": 1, "ignore_eos": True} | fields
        return self.call(key, "/v1/completions", body, url)

    def tenant(self, name):
        return next(each for each in self.status()["tenants"] if each["name"] == name)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    file = tmp_path_factory.mktemp("teams") / "tenants.yaml"
    file.write_text(FILE)
    settings = {"max_num_seqs": 2, "block_size": 16, "api_server_count": 2, "max_waiting_time": 2, "spares": False}
    with Guarded(runner=HASH_RUNNER, tenants=file, api_key="secret-plain", **settings) as server:
        server.file = file
        yield server
        assert "secret" not in server.log + server.call("secret-plain", "/metrics").text + json.dumps(server.status())


def test_a_chat_takes_a_slot_from_a_batch_whose_answers_stay_the_same(server):
    batch = {"n": 6, "max_tokens": 40}
    expected = server.complete("secret-batch", prompt(20), **batch).json()["choices"]
    with server.gate(30) as held:
        flood = in_background(server.complete, "secret-batch", prompt(20), **batch)
        held()
        chat = in_background(server.complete, "secret-chat", prompt(20, 1))
        wait_for(lambda: server.tenant("batch")["preemptions"], "the batch to give way")
    assert chat.result().json()["usage"]["completion_tokens"] == 8
    assert flood.result().json()["choices"] == expected
    wait_for(lambda: server.tenant("batch")["finished"] == 2 and server.tenant("chat")["finished"] == 1)
    metrics = server.call("secret-chat", "/metrics").text
    assert 'paddock:tenant_generation_tokens_total{tenant="batch"} 480.0' in metrics
    assert 'paddock:tenant_prompt_tokens_total{tenant="chat"} 20.0' in metrics
    assert 'paddock:tenant_time_to_first_token_seconds_count{tenant="chat"} 1.0' in metrics


def test_limits_give_a_429_also_after_the_controller_has_died(server):
    with server.gate(30) as held:
        accepted = [in_background(server.complete, "secret-batch", prompt(20, i), max_tokens=40) for i in (2, 3)]
        held()
        wait_for(lambda: server.tenant("batch")["running"] == 2)
        os.kill(server.status()["controller"]["pid"], signal.SIGKILL)
        refusal = server.complete("secret-batch", prompt(5))
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "tenant_limit")
    assert [each.result().json()["usage"]["completion_tokens"] for each in accepted] == [40, 40]
    wait_for(lambda: server.tenant("batch")["refused"] == 1)


def test_a_stream_that_waits_too_long_gets_a_429(server):
    with server.gate(30) as held:
        running = [in_background(server.complete, "secret-chat", prompt(20, i), max_tokens=40) for i in (4, 5)]
        held()
        wait_for(lambda: server.tenant("chat")["running"] == 2)
        late = server.complete("secret-chat", prompt(5), stream=True)
    assert (late.status_code, late.json()["error"]["code"]) == (429, "queue_timeout")
    assert [each.result().status_code for each in running] == [200, 200]


def test_named_tenants_find_only_their_own_prefixes(server):
    keys = ("secret-plain", "secret-chat", "secret-batch") * 2
    usages = [server.complete(key, prompt(40, 6)).json()["usage"] for key in keys]
    assert [each["prompt_tokens_details"]["cached_tokens"] for each in usages] == [0, 0, 0, 32, 32, 32]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1, "model": "m"}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}),
    ],
)
def test_every_dialect_takes_a_priority(server, path, body):
    assert server.call("secret-chat", path, body | {"priority": -5}).status_code == 200
    refusal = server.call("secret-chat", path, body | {"priority": "high"})
    assert refusal.status_code == 400 and "priority" in refusal.text


def test_sighup_reads_the_file_again_and_keeps_the_old_one_if_it_is_bad(server):
    server.file.write_text(FILE.replace("weight: 2", "secret-new: 2"))
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "is wrong at line 3" in server.log)
    assert [server.call(key, "/v1/models").status_code for key in ("secret-chat", "secret-new", "")] == [200, 401, 401]
    server.file.write_text(FILE.replace("secret-chat, weight: 2", "secret-new, weight: 5"))
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: server.call("secret-chat", "/v1/models").status_code == 401)
    wait_for(lambda: server.complete("secret-new", prompt(5)).status_code == 200)
    assert any(line.split()[:2] == ["chat", "5"] for line in server.run("status").stdout.splitlines())


@pytest.mark.heavy
def test_a_joined_host_knows_the_tenants_without_their_file(tmp_path):
    (file := tmp_path / "tenants.yaml").write_text(FILE)
    settings = {"max_num_seqs": 1, "block_size": 16, "listen": "127.0.0.1:0", "spares": False, "env": TOKEN}
    with Guarded(runner=HASH_RUNNER, tenants=file, api_key="secret-plain", **settings) as server:
        here = Machine("127.0.0.1", "::1", [])
        with Joined(here, server, f"127.0.0.1:{join_port(server)}", port=0) as agent:
            far = wait_for(lambda: re.search(r"serving clients at (\S+)", agent.log))[1]
            wait_for(lambda: [each["state"] for each in server.status()["replicas"]] == ["ready", "ready"])
            wait_for(lambda: server.call("", "/health", url=far).status_code == 200)
            batch = {"n": 3, "max_tokens": 200}
            expected = server.complete("secret-batch", prompt(20), **batch).json()["choices"]
            with server.gate(30) as held:
                floods = [
                    in_background(server.complete, "secret-batch", prompt(20), url, **batch) for url in (None, far)
                ]
                held()
                wait_for(lambda: (each := server.tenant("batch"))["running"] + each["waiting"] > 3)
                assert server.complete("secret-batch", prompt(5), far).status_code == 429
                chat = in_background(server.complete, "secret-chat", prompt(20, 1), far)
                wait_for(lambda: server.tenant("batch")["preemptions"], "the batch to give way")
            assert chat.result().status_code == 200
            assert [each.result().json()["choices"] for each in floods] == [expected] * 2
            wait_for(lambda: server.tenant("batch")["completion_tokens"] == 1800)
            file.write_text(FILE.replace("secret-chat", "secret-new"))
            server.process.send_signal(signal.SIGHUP)
            wait_for(lambda: server.complete("secret-new", prompt(5), far).status_code == 200)
            assert server.complete("secret-chat", prompt(5), far).status_code == 401
            assert "secret" not in agent.log + server.log
