"""The faults that device rules and the single owner of KV rule out, seen through the command line with no card."""

import itertools
import json
import os
import subprocess
import sys

from launcher.devices.machine import free_memory
from tests.cluster.harness import DATA, HASH_RUNNER, ROOT, TINY, Server
from tests.doubles.nvml import card, nvml_environment

OCR = DATA / "models/tiny-paddleocr_vl"
DEVICES = ["cpu", "gpu", "xpu"]
# The program is imported once, and forked for each command line.
DRIVER = """
import json, os, sys, tempfile
import launcher.cli.main, launcher.cli.commands.serve, launcher.cli.dry_run, launcher.host.serve
for words in json.load(sys.stdin):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        if not os.fork():
            os.dup2(out.fileno(), 1), os.dup2(err.fileno(), 2)
            sys.argv[1:] = words
            launcher.cli.main.main()
        status = os.waitstatus_to_exitcode(os.wait()[1])
        out.seek(0), err.seek(0)
        print(json.dumps([status, out.read(), err.read()]), flush=True)
assert "paddle" not in sys.modules
"""


def run_all(lines, **environment):
    done = subprocess.run(
        [sys.executable, "-c", DRIVER],
        input=json.dumps([["serve", *map(str, words)] for words in lines]),
        env={name: value for name, value in os.environ.items() if "VISIBLE" not in name} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def plans(lines, **environment):
    results = run_all([[*words, "--dry-run", "--json"] for words in lines], **environment)
    assert [error for status, _, error in results if status] == []
    return [json.loads(output) for _, output, _ in results]


def test_every_device_takes_the_same_batches():
    cases = list(itertools.product(DEVICES, [256, 512]))
    made = plans([TINY, f"--device={device}", f"--max-num-seqs={size}"] for device, size in cases)
    assert [(plan["config"]["device"], plan["config"]["max_num_seqs"]) for plan in made] == cases


def test_only_paddleocr_vl_on_xpu_goes_without_prefix_caching_and_only_by_default(tmp_path):
    cases = [
        ([OCR, "--device=xpu"], False, False),
        ([OCR, "--device=xpu", "--enable-prefix-caching"], True, False),
        ([OCR, "--device=xpu", "--kvcache-storage-backend=file", f"--kvcache-storage-url={tmp_path}"], True, False),
        ([TINY, "--device=xpu"], True, False),
        ([OCR, "--device=cpu"], True, False),
        ([OCR, "--device=gpu"], True, True),
        ([OCR, "--device=gpu", "--use-cudagraph"], True, True),
        ([OCR, "--device=gpu", "--no-use-cudagraph", "--no-enable-prefix-caching"], False, False),
        ([TINY, "--device=cpu", "--use-cudagraph", f"--runner={HASH_RUNNER}"], True, True),
    ]
    made = plans(words for words, _, _ in cases)
    for (words, *wanted), plan in zip(cases, made, strict=True):
        assert [plan["config"]["enable_prefix_caching"], plan["config"]["use_cudagraph"]] == wanted, words
    default, asked = ({rule["setting"]: rule["reason"] for rule in plan["rules"]} for plan in made[:2])
    assert "PaddleOCR-VL on XPU" in default["enable_prefix_caching"]
    assert "enable_prefix_caching" not in asked


def test_each_pool_has_exactly_one_owner(tmp_path):
    layouts = {
        ("--data-parallel-size=2", "--tensor-parallel-size=2"): ["mixed"],
        ("--prefill=1", "--prefill-tp=2", "--decode=2"): ["prefill", "decode"],
    }
    stores = {
        None: [],
        "file": ["--kvcache-storage-backend=file", f"--kvcache-storage-url={tmp_path}"],
        "attention_store": ["--kvcache-storage-backend=attention_store"],
    }
    cases = list(itertools.product(DEVICES, layouts, [0, 8], stores))
    lines = [
        [TINY, f"--device={device}", "--device-ids=0,1,2,3", *layout, f"--num-cpu-blocks={host}", *stores[store]]
        for device, layout, host, store in cases
    ]
    made = plans(lines, PYTHONPATH=f"{ROOT}:{ROOT}/tests/stores/doubles")
    for (device, layout, host, store), plan in zip(cases, made, strict=True):
        workers = [each for each in plan["processes"] if each["kind"] == "worker"]
        managers = {each["role"]: each["name"] for each in plan["processes"] if each["kind"] == "cache manager"}
        assert sorted(each["devices"] for each in workers) == [[f"{device}:{index}"] for index in range(4)]
        assert list(managers) == layouts[layout]
        wanted = [("device", each["devices"][0], managers[each["role"]], [each["name"]]) for each in workers]
        wanted += [("host", "memory", name, []) for name in managers.values() if host]
        wanted += [("store", store, name, []) for name in managers.values() if store]
        pools = [(each["tier"], each["place"], each["owner"], each["mapped_by"]) for each in plan["pools"]]
        assert sorted(pools) == sorted(wanted)


def test_a_plan_for_absent_cards_reads_as_text():
    flags = ["--device=xpu", "--device-ids=0,1,2,3", "--tensor-parallel-size=2", "--data-parallel-size=2"]
    ((status, text, _),) = run_all([[OCR, "--dry-run", *flags, "--api-server-count=2"]])
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 0
    assert any(row.startswith("mixed-1.1 mixed xpu:3") and row.endswith("XPU_VISIBLE_DEVICES=0,1,2,3") for row in rows)
    assert [row.split()[0] for row in rows if row.endswith("- - - - -")] == [
        "launcher",
        "controller",
        "frontend-0",
        "frontend-1",
    ]
    assert "device xpu:3 cache-mixed mixed-1.1" in rows
    assert any(row.startswith("--enable-prefix-caching False it is unproven") for row in rows)


def test_workers_and_their_manager_are_given_the_same_cards_and_near_cores():
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    cards = nvml_environment([card("GPU-a", near=[first]), card("GPU-b"), card("GPU-c", near=[last])])
    words = [TINY, "--device=gpu", "--data-parallel-size=2", f"--runner={HASH_RUNNER}"]
    (plan,) = plans([words], **cards, CUDA_VISIBLE_DEVICES="2,0")
    assert plan["notes"] == []
    assert [each["environment"] for each in plan["processes"]] == [{"CUDA_VISIBLE_DEVICES": "GPU-c,GPU-a"}] * 3
    assert [each["cores"] for each in plan["processes"][:2]] == [[last], [first]]


def test_a_plan_for_several_hosts_holds_this_hosts_part():
    words = [TINY, "--device=xpu", "--prefill=2", "--decode=6", "--listen=127.0.0.1:0", "--nnodes=2"]
    some, none = plans([[*words, "--device-ids=0,1,2"], [*words, "--device-ids=none"]])
    assert len(some["replicas"]) == 3 and none["processes"] == []
    assert "only this host's part" in some["notes"][-1]


def test_what_cannot_be_had_is_refused_with_the_reason():
    cases = {
        ("--device=cpu", "--use-cudagraph"): "captures graphs only on GPU",
        ("--device=xpu", "--use-cudagraph", "--dry-run"): "captures graphs only on GPU",
        ("--device=xpu", "--max-num-seqs=513"): "512",
        ("--device=xpu",): "--device xpu cannot run on this host",
        ("--device=gpu", "--device-ids=2", f"--runner={HASH_RUNNER}"): "2 card(s) are visible",
        ("--nnodes=2",): "--listen",
        ("--device-ids=none",): "--listen",
    }
    results = run_all([[TINY, "--port=0", *flags] for flags in cases], **nvml_environment(2), XPU_VISIBLE_DEVICES="")
    for words, (status, _, error) in zip(cases.values(), results, strict=True):
        assert status == 2 and words in error.splitlines()[-1], error


def test_the_log_warns_of_cards_that_lie_idle():
    with Server(runner=HASH_RUNNER, spares=False, env=nvml_environment(2) | {"CUDA_VISIBLE_DEVICES": "0"}) as server:
        assert "WARNING" in next(line for line in server.log.splitlines() if "chose --device cpu" in line)
        assert server.status()["workers"][0]["device"] == "cpu:0"


def test_a_card_that_is_named_twice_takes_two_replicas_but_not_two_ranks():
    shared = [TINY, "--device=gpu", "--device-ids=0,0", "--dry-run", "--json"]
    (_, split, _), (status, _, error) = run_all(
        [[*shared, "--prefill=1", "--decode=1"], [*shared, "--tensor-parallel-size=2"]]
    )
    assert [(each["place"], each["owner"], each["mapped_by"]) for each in json.loads(split)["pools"]] == [
        ("gpu:0", "cache-prefill", ["prefill-0.0"]),
        ("gpu:0", "cache-decode", ["decode-0.0"]),
    ]
    assert status == 2 and "no two ranks of a replica on the same one" in error


def test_a_plan_lowers_only_a_length_that_was_left_open():
    share = (512 << 10) / free_memory()  # about a quarter of what one request of 4096 tokens needs
    scarce = [["--device=cpu", f"--gpu-memory-utilization={share}"], ["--device=gpu", "--num-gpu-blocks-override=3"]]
    on_cpu, on_card, ample = plans([TINY, *words] for words in [*scarce, ["--device=gpu"]])
    assert 0 < on_cpu["config"]["max_model_len"] < 4096
    assert (on_card["config"]["max_model_len"], ample["config"]["max_model_len"]) == (3 * 64, 4096)
    assert on_card["rules"][-1]["reason"].startswith("one request of 4096 tokens needs 64 blocks, but each pool has 3")
    for status, _, error in run_all([TINY, *words, "--dry-run", "--max-model-len=4096"] for words in scarce):
        assert status == 2 and "One request of --max-model-len 4096 needs 64 blocks" in error
