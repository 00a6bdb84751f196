"""Getting a model from a hub that moves, refuses, fails and stalls."""

import json
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.hf_api import api

import launcher.model.hub
from ipc.errors import Refused
from launcher.devices.inventory import assume_inventory
from launcher.model.files import prepare_model
from launcher.planning.room import NoRoom, check_own_host
from launcher.settings.config import Config
from launcher.settings.rules import resolve
from tests.hub_server import NAME, Hub, files_of

MODELS = Path(__file__).parents[1] / "data/models"
FILES = files_of(MODELS / "tiny-llama")
WEIGHTS = "model.safetensors"
MOVED = FILES | {"chat_template.jinja": b"{{ messages }}", WEIGHTS: FILES[WEIGHTS][:-2] + b"\0\0"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client reads HF_ENDPOINT and HF_HUB_CACHE once, as it is imported."""
    with Hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        for module in (constants, file_download):  # Older releases keep a copy.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(launcher.model.hub, "CACHED_PATIENCE_S", 60)
        assert huggingface_hub.hf_hub_url(NAME, WEIGHTS).startswith(hub.url), "no test may reach the real hub"
        hub.push(FILES)
        yield hub


def prepare(model=NAME, weights=True, **settings):
    return prepare_model(resolve(Config(model=model, device="cpu", max_model_len=64, **settings)), weights=weights)


def test_only_what_is_used_is_fetched_and_only_once(hub):
    files = {name.replace("model-", "part-"): data for name, data in files_of(MODELS / "tiny-qwen2").items()}
    files["model.safetensors.index.json"] = files["model.safetensors.index.json"].replace(b"model-", b"part-")
    files["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
    hub.push(files | {"consolidated.safetensors": b"1", "pytorch_model.bin": b"2"})
    assert prepare().folder == prepare().folder
    assert sorted(hub.sent) == sorted(files)


def test_the_rest_of_a_partial_cache_is_fetched(hub):
    huggingface_hub.snapshot_download(NAME, allow_patterns=["config.json", "tokenizer.json", WEIGHTS])
    assert files_of(prepare().folder) == FILES
    assert hub.sent.count(WEIGHTS) == 1


def test_a_branch_is_followed_and_other_hosts_get_its_commit(hub):
    first = prepare()
    assert first.commit == first.settings.revision == hub.main
    hub.push(MOVED)
    assert files_of(prepare_model(first.settings).folder) == FILES
    second = prepare()
    assert (second.commit, files_of(second.folder)) == (hub.main, MOVED)
    hub.trouble = lambda route, file: (503, "")
    assert prepare().commit == second.commit


def test_a_branch_that_moves_during_the_download_mixes_nothing(hub):
    hub.trouble = lambda route, file: hub.push(MOVED) and None if route == "resolve" else None
    assert files_of(prepare().folder) == FILES


@pytest.mark.parametrize(
    "trouble",
    [
        lambda route, file: (503, ""),
        lambda route, file: (401, "RepoNotFound"),
        lambda route, file: "stall",
        lambda route, file: "stall" if route == "tree" else None,
        lambda route, file: "stall" if file == WEIGHTS else None,
        lambda route, file: (403, "GatedRepo") if file == WEIGHTS else None,
    ],
)
def test_no_trouble_of_the_hub_holds_up_a_cached_model(hub, monkeypatch, caplog, trouble):
    cached = prepare().commit
    hub.push(MOVED)
    hub.trouble = trouble
    monkeypatch.setattr(launcher.model.hub, "CACHED_PATIENCE_S", 0.3)
    assert prepare().commit == cached
    assert f"using the cached commit {cached}" in caplog.text
    hub.trouble = lambda route, file: (503, "")
    assert prepare().commit == cached, "half an update has not hidden it"


def test_a_dry_run_fetches_no_weights_and_hides_none(hub):
    cached = prepare().commit
    hub.push(MOVED)
    assert prepare(weights=False).commit == hub.main
    hub.trouble = lambda route, file: (503, "")
    assert prepare().commit == cached and hub.sent.count(WEIGHTS) == 1


def test_a_dry_run_needs_no_weights_in_a_folder_but_checks_those_that_are_there(tmp_path):
    (tmp_path / "config.json").write_bytes(FILES["config.json"])
    assert prepare(str(tmp_path), weights=False).vocab_size == 384
    with pytest.raises(Refused, match="no safetensors weights"):
        prepare(str(tmp_path))
    (tmp_path / WEIGHTS).write_bytes(FILES[WEIGHTS][:100])
    with pytest.raises(Refused, match="cut short"):
        prepare(str(tmp_path), weights=False)


def test_weights_that_have_no_room_are_not_fetched(hub):
    vast = json.loads(FILES["config.json"]) | {"intermediate_size": 2**30, "num_hidden_layers": 512}
    hub.push(FILES | {"config.json": json.dumps(vast).encode()})
    config = resolve(Config(model=NAME, device="cpu"))
    with pytest.raises(NoRoom, match="for the weights: add --quantization"):
        prepare_model(config, check_room=partial(check_own_host, assume_inventory("cpu", None, 1)))
    assert WEIGHTS not in hub.sent


def test_a_model_is_refused_before_its_weights_are_fetched(hub):
    hub.push(FILES | {"config.json": json.dumps(json.loads(FILES["config.json"]) | {"hidden_act": "gelu"}).encode()})
    with pytest.raises(Refused, match="hidden_act"):
        prepare()
    assert WEIGHTS not in hub.sent


@pytest.mark.parametrize(
    ("settings", "trouble", "words"),
    [
        ({"revision": "nope"}, None, "no branch, tag or commit 'nope'"),
        ({"revision": "0" * 40}, None, "no branch, tag or commit '000"),
        ({"model": "owner/other"}, None, "no such model"),
        ({"model": "some/missing/folder"}, None, "no valid name"),
        ({}, (401, "GatedRepo"), "gated.*HF_TOKEN"),
        ({}, (403, ""), "status 403"),
    ],
)
def test_a_refusal_names_its_cause_and_is_not_tried_again(hub, caplog, settings, trouble, words):
    hub.trouble = lambda route, file: trouble if route == "resolve" else None
    with pytest.raises(Refused, match=words):
        prepare(**settings)
    assert "trying again" not in caplog.text


@pytest.mark.parametrize(("revision", "words"), [("v2", "the name, --revision 'v2', HF"), (None, "the name, HF")])
def test_a_404_with_no_reason_points_at_a_revision_that_was_given(hub, revision, words):
    hub.trouble = lambda route, file: (404, "")
    with pytest.raises(Refused, match=f"status 404.*{words}"):
        prepare(revision=revision)


@pytest.mark.parametrize("failing", ["revision", "tree"])
def test_an_outage_is_waited_out(hub, failing):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    failures = [(503, "")]
    hub.trouble = lambda route, file: failures.pop() if failures and route == failing else None
    assert files_of(prepare().folder) == FILES and not failures


def test_an_outage_between_the_small_files_and_the_weights_is_waited_out(hub):
    failures = [(503, "")]
    hub.trouble = lambda route, file: failures.pop() if failures and len(hub.sent) == len(FILES) - 1 else None
    assert files_of(prepare().folder) == FILES and not failures


@pytest.mark.parametrize(("trouble", "words"), [((502, ""), "status 502"), ("stall", "1 MiB|timed out")])
def test_a_long_outage_is_named(hub, monkeypatch, trouble, words):
    monkeypatch.setattr(launcher.model.hub, "PATIENCE_S", 0.4)
    hub.trouble = lambda route, file: trouble
    with pytest.raises(Refused, match=f"the hub failed for .*({words})"):
        prepare()


def test_a_custom_runner_starts_offline_without_safetensors(hub, monkeypatch):
    hub.push({name: data for name, data in FILES.items() if name != WEIGHTS})
    runner = "tests.cluster.runners:HashRunner"
    cached = prepare(runner=runner).commit
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.trouble = lambda route, file: (503, "")
    assert prepare(runner=runner).commit == cached
    with pytest.raises(Refused, match="HF_HUB_OFFLINE"):
        prepare()
