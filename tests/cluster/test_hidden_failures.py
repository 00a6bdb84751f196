"""Failures that no death gives away: a runner that serves nobody, a hung allocation, a stuck copy."""

import os
import shutil

import pytest

from tests.cluster.harness import HASH_RUNNER, HTTP, ROOT, TINY, RequestFailed, Server, prompt, wait_for
from tests.cluster.runners import NAN_TOKEN, RAISE_TOKEN

FAULTY_POOLS = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "tests/cluster/faulty_pools", ROOT]))}


def events(server):
    return [(event["kind"], event["subject"]) for event in server.status()["events"]]


@pytest.mark.parametrize(
    ("manner", "cause"), [("raises", "the card has failed"), ("narrow", r"shape \[1, 383\], but must give \[1, 384\]")]
)
def test_a_runner_that_fails_in_every_step_ends_the_cluster_and_no_request_is_blamed(manner, cause):
    server = Server(runner=HASH_RUNNER, max_restarts=2)
    server.set("broken", {"cpu:0": manner})
    with server:
        with pytest.raises(RequestFailed, match=f"No replica is left to serve.*{cause}"):
            server.ask(prompt(20))
        assert server.wait_exit() == 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shutil.copytree(TINY, tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="module")
def split(model, tmp_path_factory):
    store = {"kvcache_storage_backend": "file", "kvcache_storage_url": tmp_path_factory.mktemp("store")}
    layout = {"prefill": 1, "decode": 1, "min_remote_prefill_tokens": 0}
    with Server(
        model, runner=HASH_RUNNER, env=FAULTY_POOLS, max_restarts=2, hang_timeout=2, **layout, **store
    ) as server:
        yield server


@pytest.mark.parametrize(("name", "manner"), [("prefill-0", "raises"), ("decode-0", "nan")])
def test_a_replica_that_breaks_is_given_up_until_it_is_mended(split, name, manner):
    expected = split.ask(prompt(20))
    split.set("broken", {split.child(f"{name}.0")["device"]: manner})
    if manner == "nan":
        with pytest.raises(RequestFailed, match="not finite"):
            split.ask(prompt(20))
    else:
        for _ in range(2):  # One death could be chance.
            assert split.ask(prompt(20)) == expected
            wait_for(lambda: split.child(f"{name}.0")["state"] in ("ready", "failed"))
    wait_for(lambda: split.child(f"{name}.0")["state"] == "failed")
    assert (split.status()["state"], split.ask(prompt(20))) == ("degraded", expected)

    def counts():
        status, metrics = split.status(), HTTP.get(f"{split.url}/metrics").text.splitlines()
        totals = {name: total for name, total in status["requests"].items() if not name.endswith("_per_s")}
        tiers = [(tier["asked_tokens"], tier["written_bytes"], tier["fill"]) for tier in status["tiers"]]
        return totals, tiers, [line for line in metrics if line.startswith("paddock:steps_total")]

    wait_for(lambda: not any(pool["used_blocks"] for pool in split.pools()))
    before = counts()
    split.set("broken", {})
    assert split.run("restart", name).returncode == 0
    split.wait_idle()
    assert counts() == before, "its probe shows nowhere"
    assert split.ask(prompt(20)) == expected


def test_a_request_that_fails_leaves_the_prefix_that_it_only_read(split):
    shared = prompt(128, seed=1)
    split.ask([*shared, 11])
    for token, cause in ((NAN_TOKEN, "not finite"), (RAISE_TOKEN, "cannot bear")):
        split.wait_idle()
        before = [pool["cached_blocks"] for pool in split.pools()]
        with pytest.raises(RequestFailed, match=cause):
            split.ask([*shared, *prompt(70, seed=token), token])
        split.wait_idle()
        assert [pool["cached_blocks"] for pool in split.pools()] == before


def test_a_grammars_error_forgets_nothing(split, model):
    shared, as_json = prompt(128, seed=2), {"response_format": {"type": "json_object"}, "max_tokens": 2}
    split.ask([*shared, 11], **as_json)
    assert split.run("restart").returncode == 0
    (model / "tokenizer.json").rename(model / "away")  # A worker reads it for its first grammar.
    with pytest.raises(RequestFailed, match="its grammar cannot be used"):
        split.ask([*shared, 12], **as_json)
    (model / "away").rename(model / "tokenizer.json")
    split.wait_idle()
    found = {tier["tier"]: tier["hit_tokens"] for tier in split.status()["tiers"]}
    split.ask([*shared, 13])
    assert split.status()["tiers"][0]["hit_tokens"] == found["device"] + 128


@pytest.mark.heavy
def test_a_restarted_manager_is_excused_from_the_watchdog_only_until_the_start_up_timeout():
    with Server(runner=HASH_RUNNER, env=FAULTY_POOLS, startup_timeout=8) as server:
        server.set("hang_allocation", True)
        server.kill("cache-mixed")
        server.wait_restarts("cache-mixed", 2)
        assert "cache-mixed did not make its pools" in server.log
        assert len(server.ask(prompt(20)).token_ids) == 24


def test_a_stuck_copy_is_an_event_and_its_manager_is_replaced(split):
    expected = split.ask(prompt(20))
    split.set("hang_copy", True)
    assert split.ask(prompt(20)) == expected
    split.wait_restarts("cache-decode", 1)
    assert ("copy_stuck", "cache-decode") in events(split)
    assert "a copy" in split.child("cache-decode")["last_exit"]["cause"]
    hand_offs = split.status()["requests"]["hand_offs"]
    assert split.ask(prompt(20)) == expected
    assert split.status()["requests"]["hand_offs"] == hand_offs + 1
