"""Updates and drains under load, with processes killed meanwhile. Each answer equals its twin from one model."""

import json
import os
import shutil
import signal
import threading
from contextlib import contextmanager

import psutil
import pytest

from tests.cluster.harness import (
    HASH_RUNNER,
    HTTP,
    TINY,
    Server,
    in_background,
    is_alive,
    prompt,
    varied_requests,
    wait_for,
)

REQUESTS = varied_requests(4, max_tokens=40)
ADMIN = {"Authorization": "Bearer admin"}


def make_model(folder, **config):
    shutil.copytree(TINY, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((TINY / "config.json").read_text()) | config))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "current").symlink_to(make_model(folder / "first"))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    layout = {"data_parallel_size": 2, "device_ids": "0,1,2", "max_restarts": 100}
    with Server(folder / "current", runner=HASH_RUNNER, env={"PADDOCK_ADMIN_KEY": "admin"}, **layout) as server:
        yield server


def control(server, route, **body):
    return HTTP.post(f"{server.url}/v1/cluster/{route}", json=body, headers=ADMIN)


def update(server, **settings):
    assert control(server, "update", settings=settings).status_code == 200
    return lambda *states: wait_for(lambda: (now := server.status()["update"])["state"] in states and now, states)


def fingerprints(server):
    return {replica["system_fingerprint"] for replica in server.status()["replicas"]}


@contextmanager
def load(server):
    """Yields the answers so far, each with its request's index."""
    answers, is_over = [], threading.Event()

    def ask(index):
        while not is_over.wait(0.05):
            answers.append((index, server.ask(REQUESTS[index][0], **REQUESTS[index][1])))

    clients = [in_background(ask, index) for index in range(len(REQUESTS))]
    try:
        yield answers
    finally:
        is_over.set()
    for client in clients:
        client.result()
    assert answers


def test_an_update_outlasts_kills_and_an_open_answer_ends_on_its_own_model(server, folder):
    old, [old_fingerprint] = server.ask_all(REQUESTS)(), fingerprints(server)
    long_twin = server.ask(prompt(100), max_tokens=200)
    with load(server) as answers:
        with server.gate(250) as held:
            long = in_background(server.ask, prompt(100), max_tokens=200)
            worker = held()
            until = update(server, model=str(make_model(folder / "second", test_weights=1)), served_model_name="two")
            until("rolling")
            os.kill(server.status()["controller"]["pid"], signal.SIGKILL)
            os.kill(worker, signal.SIGKILL)
        assert until("done", "failed")["state"] == "done"
    new = server.ask_all(REQUESTS)()  # under the old name
    assert long.result() == long_twin and new != old
    assert all(answer in (old[index], new[index]) for index, answer in answers)
    server.wait_idle()
    status, [fingerprint] = server.status(), fingerprints(server)
    assert (status["model"], status["weights"]) == ("two", str(folder / "second")) and fingerprint != old_fingerprint
    assert [each["name"] for each in status["cache_managers"]] == ["cache-mixed-v2"]
    assert [each["device"] for each in status["workers"]] == ["cpu:0", "cpu:1"]
    reply = HTTP.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 1}).json()
    assert reply["system_fingerprint"] == fingerprint


def test_a_model_that_does_not_start_is_rolled_back_from_packed_weights(server, folder):
    expected, before = server.ask_all(REQUESTS)(), fingerprints(server)
    with load(server) as answers:
        done = server.run("update", make_model(folder / "broken", test_load_error="too large for the card"))
    assert done.returncode == 1 and "too large for the card" in done.stderr
    assert all(answer == expected[index] for index, answer in answers)
    server.wait_idle()
    assert fingerprints(server) == before


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"runner": "os:system"}, "--runner cannot be changed by an update, as it names code"),
        ({"kvcache_storage_backend": "a:B"}, "--kvcache-storage-backend cannot be changed"),
        ({"data_parallel_size": 3}, "use `paddock scale`"),
        ({"max_num_seqs": 10**30}, "--max-num-seqs cannot be"),
        ({"max_num_seq": 3}, "did you mean 'max_num_seqs'"),
    ],
)
def test_a_setting_that_cannot_change_is_refused_by_name(server, settings, cause):
    refusal = control(server, "update", settings=settings)
    assert refusal.status_code == 400 and cause in refusal.json()["error"]["message"]


def test_what_is_wrong_or_unchanged_stops_no_replica(server, folder):
    before = [each["pid"] for each in server.status()["workers"]]
    assert "no model folder" in update(server, model=str(folder / "missing"))("failed")["error"]
    for template in ("{{ raise_exception(messages | length) }}", "{{ 'it reads nothing' }}"):
        assert "Its chat template" in update(server, chat_template=template)("done", "failed")["error"]
    assert update(server)("done", "failed")["error"] is None
    assert [each["pid"] for each in server.status()["workers"]] == before


def test_a_drained_device_is_emptied_and_stays_out_of_use(server):
    def devices():
        return {each["device"]: each["pid"] for each in server.status()["workers"]}

    expected, before = server.ask_all(REQUESTS)(), devices()
    with load(server) as answers:
        assert control(server, "drain", name="mixed-0").json()["drained"] == ["cpu:0"]
        assert devices().keys() == {"cpu:1", "cpu:2"} and devices()["cpu:1"] == before["cpu:1"]
        assert not is_alive(before["cpu:0"]) and "cpu:0" not in {pool["device"] for pool in server.pools()}
        psutil.Process(before["cpu:1"]).kill()
        assert control(server, "drain", name="cpu:2").json()["missing_replicas"] == 1
        assert "last replica" in control(server, "drain", name="cpu:1").json()["error"]["message"]
        assert "no device, host or replica" in control(server, "drain", name="gpu:7").json()["error"]["message"]
        assert control(server, "undrain", name="mixed-0").json()["drained"] == ["cpu:2"]
    assert all(answer == expected[index] for index, answer in answers)
    server.wait_idle()
    assert devices().keys() == {"cpu:0", "cpu:1"}


def test_with_one_replica_new_requests_wait_for_a_repointed_link(server, folder):
    control(server, "scale", data_parallel_size=1).raise_for_status()
    update(server, model=str(folder / "current"))("done")
    old = server.ask_all(REQUESTS)()
    (folder / "next").symlink_to(make_model(folder / "third", test_weights=2, text_config=None))
    (folder / "next").replace(folder / "current")
    assert "paddock update" in control(server, "restart").json()["warning"]
    with server.gate(110) as held:
        begun = in_background(server.ask, REQUESTS[0][0], **REQUESTS[0][1])
        held()
        waiting = in_background(server.ask, REQUESTS[1][0], **REQUESTS[1][1])
        wait_for(lambda: sum(server.status()["requests"][each] for each in ("running", "waiting")) == 2)
        until = update(server)
        assert "update is under way" in control(server, "drain", name="cpu:2").json()["error"]["message"]
        until("rolling")
    until("done")
    assert begun.result() == old[0]
    assert waiting.result() == server.ask(REQUESTS[1][0], **REQUESTS[1][1]) != old[1]
