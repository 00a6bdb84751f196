"""The bytes that `--dry-run` plans, against real clusters and through the command line."""

import json
import mmap
import os
import re
import socket
from pathlib import Path

import psutil
import pytest

from tests.cluster.harness import DATA, HASH_RUNNER, TINY, Server, flags, paddock, wait_for
from tests.cluster.test_device_plans import plans, run_all
from tests.doubles.nvml import nvml_environment
from tests.large_models import ERNIE_300B, VAST, weightless

GIB = 1 << 30
RECIPE = ["--quantization=wint4", "--prefill=1", "--decode=1", "--tensor-parallel-size=4"]
heavy = pytest.mark.heavy


def mapped_weights(pid):
    return sum(
        each.size for each in psutil.Process(pid).memory_maps() if "memfd:" in each.path and "weights-" in each.path
    )


def held_weights(pid):
    links = [link for link in Path(f"/proc/{pid}/fd").iterdir() if "weights-" in os.path.realpath(link)]
    return sum(link.stat().st_size for link in links)


@pytest.mark.parametrize(
    ("model", "settings", "kernels"),
    [
        ("tiny-llama", {}, None),
        ("tiny-ernie4_5_moe", {"quantization": "wint4", "prefill": 1, "decode": 1, "decode_tp": 2}, None),
        ("tiny-paddleocr_vl", {"tensor_parallel_size": 2}, None),
        pytest.param("tiny-llama", {"data_parallel_size": 2}, "paddle", marks=heavy),
        pytest.param("tiny-smolvlm", {"quantization": "wint8"}, None, marks=heavy),
        pytest.param("tiny-gptq", {"tensor_parallel_size": 2}, None, marks=heavy),
    ],
)
def test_workers_map_the_planned_bytes(model, settings, kernels):
    folder, environment = DATA / "models" / model, {"PADDOCK_KERNELS": kernels} if kernels else {}
    (plan,) = plans([[folder, "--device=cpu", *flags(**settings)]], **environment)
    planned = {each["workers"][0]: each["weight_bytes"] for each in plan["memory"]["devices"]}
    with Server(folder, device="cpu", spares=False, env=environment, **settings) as server:
        status = server.status()
        mapped = {each["name"]: mapped_weights(each["pid"]) for each in status["workers"]}
        assert mapped == {name: size + -size % mmap.PAGESIZE for name, size in planned.items()}
        assert held_weights(server.process.pid) == plan["memory"]["host"]["weight_bytes"]
        assert status["quantization"] == settings.get("quantization", "gptq" if "gptq" in model else None)
        if "quantization" in settings:
            assert f"quantized as {settings['quantization']}" in " ".join(server.run("status").stdout.split())
    assert plan["memory"]["fits"] is True


def test_ernie_300b_is_planned_on_four_prefill_and_four_decode_cards_from_its_config_alone(tmp_path):
    folder = weightless(tmp_path, ERNIE_300B)
    for device, plan in zip(
        ["gpu", "xpu"], plans([folder, f"--device={d}", *RECIPE] for d in ["gpu", "xpu"]), strict=True
    ):
        cards, host = plan["memory"]["devices"], plan["memory"]["host"]
        assert [each["device"] for each in cards] == [f"{device}:{index}" for index in range(8)]
        assert [each["workers"][0].partition("-")[0] for each in cards] == ["prefill"] * 4 + ["decode"] * 4
        assert 4.5 < 8 * host["weight_bytes"] / 299.5e9 < 4.7, "bits for each weight: 4.5, and a few matrices at 8.5"
        assert host["weight_bytes"] == sum(each["weight_bytes"] for each in cards[:4]), "the roles share one copy"
        assert {each["request_kv_bytes"] for each in cards} == {131072 * 54 * 2 * 2 * 128 * 2}
        longest = {each["size_bytes"] // GIB: each["max_model_len"] for each in plan["memory"]["usual_cards"]}
        assert 0 == longest[32] < longest[48] < longest[64] == 131072
        assert plan["memory"]["fits"] is (None if host["fits"] else False)
        assert "tokenizer.json" in plan["notes"][-1]


def test_the_recipe_in_the_docs_shows_what_is_printed(tmp_path):
    ((status, text, _),) = run_all([[weightless(tmp_path, ERNIE_300B), "--device=gpu", *RECIPE, "--dry-run"]])
    docs = (DATA.parents[1] / "docs/reference/roles.md").read_text()
    shown = re.findall(r"^(?:gpu:\d|Requests of|Cards of) .*", docs, re.MULTILINE)
    assert status == 0 and len(shown) > 8 and set(shown) <= set(text.splitlines())


def test_cards_of_known_size_decide_and_the_exit_status_stays_0(tmp_path):
    words = [weightless(tmp_path, ERNIE_300B), "--device=gpu", "--tensor-parallel-size=4"]
    shared = ["--quantization=wint4", "--device-ids=0,0,1,1,2,2,3,3"]
    made = plans([[*words, "--quantization=wint4"], words, [*words, *shared]], **nvml_environment(4))
    small, large, divided = (plan["memory"] for plan in made)
    assert [(each["size_bytes"], each["fits"]) for each in small["devices"]] == [(80 * GIB, True)] * 4
    assert large["fits"] is False and large["verdict"][-1] == "The plan does not fit."
    assert re.match("The card gpu:0 has 80.0 GiB.*--tensor-parallel-size.*--quantization", large["verdict"][0])
    assert "gpu:0 is divided into 2 shares" in divided["verdict"][0]
    assert divided["devices"][0]["fits"] is False and "only once in --device-ids" in " ".join(divided["verdict"])


def test_a_plan_says_what_it_cannot_know(tmp_path):
    awq = DATA / "models/tiny-awq"
    absent = weightless(tmp_path, json.loads((awq / "config.json").read_bytes()))
    custom, assumed, read = plans([[TINY, f"--runner={HASH_RUNNER}"], [absent], [awq]])
    assert custom["memory"]["fits"] is None and "custom runner" in custom["memory"]["verdict"][-1]
    assert custom["memory"]["devices"][0].keys() == read["memory"]["devices"][0].keys()
    assert custom["memory"]["host"].keys() == read["memory"]["host"].keys()
    assert "every layer is quantized" in assumed["notes"][-1] and read["notes"] == []
    assert assumed["memory"]["host"]["weight_bytes"] == read["memory"]["host"]["weight_bytes"]


def test_what_is_refused_before_any_load(tmp_path):
    vast = weightless(tmp_path / "vast", VAST)
    no_tokenizer = weightless(tmp_path / "tiny", json.loads((TINY / "config.json").read_bytes()))
    (no_tokenizer / "model.safetensors").symlink_to(TINY / "model.safetensors")
    cases = {
        (vast, "--device=cpu", "--port=0", "--no-spares"): "for the weights: add --quantization wint8 or wint4",
        (no_tokenizer, "--dry-run"): "has no tokenizer.json",
        (TINY, "--quantization=awq"): f"paddock serve {TINY}",
        (TINY, "-q", "gptq"): f"paddock serve {TINY}",
    }
    for words, (status, _, error) in zip(cases.values(), run_all(cases), strict=True):
        assert status == 2 and words in error.splitlines()[-1], error
        assert ("a quantized checkpoint names its own format" in error) == words.startswith("paddock serve")


@heavy
def test_a_long_load_shows_its_progress_and_is_no_hang():
    with Server(runner="tests.cluster.slow_loading:SlowLoadingRunner", hang_timeout=1, spares=False) as server:
        shares = re.findall(r"\[mixed-0\.0\] loaded (\d+)% of", server.log.partition("] profile:")[0])
        assert len(set(shares)) > 1 and server.status()["restarts"] == 0


def test_a_host_that_has_no_room_for_the_weights_does_not_join(tmp_path):
    token = {"PADDOCK_CLUSTER_TOKEN": "a token that both sides know, and long enough"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with Server(device="cpu", device_ids="none", listen=address, env=token, wait=False) as server:
        wait_for(lambda: "waiting for 1 more host" in server.log, "the launcher to listen")
        result = paddock("join", address, "--model", weightless(tmp_path, VAST), env=token)
    assert result.returncode == 2 and result.stderr.strip().endswith("use a host with more free memory."), result.stderr
