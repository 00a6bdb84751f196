"""`paddock check`, for real on the CPU, and on doubles of NVML and the CUDA driver."""

import json

from launcher.cli.check.findings import format_findings
from launcher.cli.check.probe import Probe, run_probes
from tests.cluster.harness import TINY, is_alive, paddock, wait_for
from tests.doubles.cards import card_environment
from tests.doubles.nvml import card, nvml_environment


def check(*words, **environment):
    result = paddock("check", "--json", *words, env=environment)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report["ok"], {each["name"]: each for each in report["checks"]}


def test_this_machine_passes_and_a_killed_worker_is_timed():
    is_sound, rows = check(TINY, "--device=cpu")
    assert is_sound, rows
    assert all(rows[name]["result"] == "ok" for name in ("pool on cpu:0", "copies", "all-reduce", "attention"))
    assert "paused the stream for" in rows["serving"]["detail"]


def test_cards_are_tested_as_far_as_they_can_be_without_their_paddle():
    environment = nvml_environment([card("GPU-a"), card("GPU-b", compute_mode=3)])
    environment |= card_environment("gpu")
    _, rows = check("--device=gpu", **environment, CUDA_VISIBLE_DEVICES="0,1")
    assert all(rows[name]["result"] == "ok" for name in ("driver", "gpu:0", "pool on gpu:0", "pool on gpu:1", "copies"))
    assert "580.65.06, for CUDA up to 12.8" in rows["driver"]["detail"]
    assert rows["gpu:1"]["result"] == "warning" and "-c DEFAULT" in rows["gpu:1"]["advice"]
    assert rows["Paddle"]["result"] == "failed" and "/cu126/" in rows["Paddle"]["advice"]
    assert all(
        rows[name]["result"] == "skipped" for name in ("graph replay", "all-reduce in a graph", "bfloat16 matmul")
    )


def test_absent_cards_fail_with_advice():
    is_sound, rows = check("--device=xpu", XPU_VISIBLE_DEVICES="")
    assert not is_sound and rows["devices"]["result"] == "failed" and rows["devices"]["advice"]


def test_a_probe_that_raises_crashes_or_hangs_is_one_row(tmp_path):
    hang = f"sleep 600 & echo $! > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/pid; wait"
    probes = [
        Probe("fine", "os.path:basename", ["a/\x1b[2Jb"], "unused"),
        Probe("raises", "os:listdir", [str(tmp_path / "absent")], "Make it."),
        Probe("crashes", "ctypes:string_at", [0], "Mend it."),
    ]
    fine, raises, crashes = findings = run_probes(probes, {}, 120)
    assert (fine.result, fine.advice) == ("ok", "")
    assert raises.result == "failed" and raises.detail.startswith("FileNotFoundError")
    assert crashes.result == "failed" and "Segmentation fault" in crashes.detail
    text = format_findings(findings)
    assert "\x1b" not in text and text.endswith("raises: Make it.\ncrashes: Mend it.\n2 check(s) failed.")

    for deadline_s in (1, 5, 30):  # until the probe has had time to start its own child
        (hangs,) = run_probes([Probe("hangs", "os:system", [hang], "")], {}, deadline_s)
        assert (hangs.result, hangs.detail) == ("failed", f"no answer within {deadline_s} s")
        if (tmp_path / "pid").exists():
            break
    wait_for(lambda: not is_alive(int((tmp_path / "pid").read_text())), "the probe's child to end")


def test_an_xpu_gets_its_own_rows_and_a_missing_fused_kernel_is_only_a_warning():
    """The double has Paddle's calls for pools, and none of its ops."""
    _, rows = check("--device=xpu", "--device-ids=1", **card_environment("xpu"))
    assert all(rows[name]["result"] == "ok" for name in ("Paddle", "xpu:1", "pool on xpu:1", "copies")), rows
    assert rows["bfloat16 matmul"]["result"] == rows["ops on the card"]["result"] == "failed"
    assert rows["fused attention"]["result"] == "warning" and "plain attention" in rows["fused attention"]["advice"]
