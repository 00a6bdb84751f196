"""Finding cards. The real pynvml runs against a double of its library; XPU's files, tool and Paddle are doubles."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ipc.errors import Refused
from launcher.devices import kunlun, xpu_claims
from launcher.devices.cards import Card, read_cards
from launcher.devices.discovery import require
from launcher.devices.found import Unusable
from launcher.devices.inventory import take_inventory
from launcher.devices.machine import allowed_cores
from launcher.devices.paddle_build import Gpu, find_paddle, paddle_fault
from tests.cluster.harness import ROOT
from tests.doubles.cards import card_environment
from tests.doubles.nvml import card, mig, nvml_environment

GIB = 1 << 30
FIRST, LAST = allowed_cores()[0], allowed_cores()[-1]
A, B, C = "GPU-aa11-0", "GPU-aa22-0", "GPU-cc33-0"
THREE = [card(A, near=[FIRST, 127]), card(B, near=[LAST]), card(C)]
SPLIT = [card(A), mig("MIG-11", 0, 3), mig("MIG-12", 1, 3, 1), mig("MIG-21", 4, 5), card(B)]
PRELUDE = """
import json, os, sys
from launcher.devices.cards import read_cards
from launcher.devices.discovery import discover
from launcher.devices.inventory import take_inventory
def seen(listed, ids=None):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None) if listed is None else os.environ.update(CUDA_VISIBLE_DEVICES=listed)
    try:
        return take_inventory("gpu", ids, 1)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
"""


def on_host(expression, cards, *, path=ROOT, before="", **options):
    """Evaluate it in a process whose NVML shows these cards. Gives the value and the log."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("VISIBLE_DEVICES")}
    environment |= nvml_environment(cards, **options) | {"PYTHONPATH": f"{path}:{ROOT}"}
    code = f"{PRELUDE}\n{before}\nprint(json.dumps({expression}, default=vars))\nassert 'paddle' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def assert_visible(cards, wanted, **options):
    results, _ = on_host(f"[seen(listed) for listed in {list(wanted)}]", cards, **options)
    for (listed, identities), result in zip(wanted.items(), results, strict=True):
        if identities:
            assert result["environment"] == {"CUDA_VISIBLE_DEVICES": ",".join(identities)}, listed
            assert result["devices"] == [f"gpu:{index}" for index in range(len(identities))]
        else:
            assert result.startswith("Refused") and "hides every card" in result, listed


def fake_paddle(folder, *, cuda="False", xpu="False", version="3.3.0", architectures=(), core=""):
    fields = {"full_version": version, "cuda_version": cuda, "xpu_xre_version": xpu}
    fields |= {"hip_version": None, "compiled_cuda_archs": list(architectures)}
    for name, text in {
        "__init__.py": "",
        "version/__init__.py": "".join(f"{name:<16} = {value!r}\n" for name, value in fields.items()),
        "base/core.py": core,
    }.items():
        (folder / "paddle" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "paddle" / name).write_text(text)
    return folder


def test_children_see_the_visible_cards_by_uuid_in_the_order_given():
    wanted = {None: [A, B, C], "2,0": [C, A], " 1 , 2,": [B, C], f"{C},{A}": [C, A], "GPU-cc,GPU-AA2,0": [C, B, A]}
    wanted |= {"0,2,-1,1": [A, C], "1,7,0": [B], "1,1,0": [B], f"0,{A}": [A]}
    assert_visible(THREE, wanted | dict.fromkeys(["", "-1", "3", "GPU-aa", "GPU-", "NoDevFiles", "9" * 5000]))


def test_mig_devices_count_as_cuda_counts_them():
    wanted = {None: ["MIG-11", "MIG-21", B], "MIG-21,MIG-12": ["MIG-21", "MIG-12"], "MIG-12,MIG-11,1": ["MIG-12", B]}
    wanted |= {f"MIG-{A}/3/1": ["MIG-12"], "0": ["MIG-11"], A: ["MIG-11"], f"MIG-{A}/4/0": None, "MIG-1": None}
    assert_visible(SPLIT, wanted)
    assert_visible(SPLIT, {None: ["MIG-11"], "1,MIG-21,MIG-11": ["MIG-21"], "1": [B]}, driver="535.183.01")


def test_a_card_that_the_scheduler_forbids_is_left_out():
    assert_visible([card(A, allowed=False), card(B)], {None: [B], B: [B], "0": [B], A: None})


def test_ids_cores_and_readings_follow_the_physical_card():
    (inventory, cards, refusal), _ = on_host("[i := seen('2,1,0', [2, 1]), read_cards(i), seen('2,1', [2])]", THREE)
    assert inventory["devices"] == ["gpu:2", "gpu:1"]
    assert inventory["near_cores"]["gpu:1"] == [LAST]
    assert inventory["near_cores"]["gpu:2"] == [core for core in allowed_cores() if core in (FIRST, 127)]
    assert [Card(**each) for each in cards] == [
        Card("gpu:2", "NVIDIA Double", 1 * GIB, 80 * GIB, 0),
        Card("gpu:1", "NVIDIA Double", 2 * GIB, 80 * GIB, 10),
    ]
    assert "--device-ids names 2, but 2 card(s) are visible" in refusal


def test_a_mig_device_has_memory_but_no_load():
    cards, _ = on_host("read_cards(seen('MIG-21'))", SPLIT)
    assert [Card(**each) for each in cards] == [Card("gpu:0", "NVIDIA Double", 4 * GIB, 80 * GIB, None)]


def test_what_may_stop_a_start_is_logged():
    _, log = on_host("seen('0,1,5')", [card(A, compute_mode=3), card(B, major=7)])
    assert "CUDA_VISIBLE_DEVICES=0,1,5 gives only 2 card(s)" in log
    assert "gpu:0 may not work, as its compute mode" in log and f"nvidia-smi -i {A} -c DEFAULT" in log
    assert "gpu:1 may not work, as its compute capability is 7.0" in log


@pytest.mark.parametrize(
    ("paddle", "options", "kind", "idle", "words"),
    [
        ({"cuda": "12.6"}, {}, "gpu", False, "2 GPU card(s) are visible"),
        ({}, {}, "cpu", True, "for CPU only: run `pip uninstall -y paddlepaddle && pip install 'paddlepaddle-gpu"),
        ({"cuda": "12.6", "version": "3.2.2"}, {}, "cpu", True, "Paddock supports only 3.3.x"),
        ({"cuda": "13.0"}, {}, "cpu", True, "the driver runs only code for CUDA 12"),
        ({"xpu": "5.0"}, {}, "xpu", True, "1 XPU card(s) are visible"),
        ({"cuda": "12.6"}, {"before": "os.environ['CUDA_VISIBLE_DEVICES'] = ''"}, "cpu", False, "hides every card"),
        ({"cuda": "12.6"}, {"before": "sys.modules['pynvml'] = None"}, "cpu", True, "pip install '.[gpu]'"),
        ({"cuda": "12.6"}, {"driver": ""}, "cpu", True, "does not start (Driver Not Loaded)"),
    ],
)
def test_auto_takes_the_first_kind_that_can_run_and_says_why(tmp_path, paddle, options, kind, idle, words):
    (tmp_path / "xpu0").touch()
    before = f"from launcher.devices import kunlun; kunlun.DEVICE_FILES = kunlun.Path({str(tmp_path)!r})\n"
    options = options | {"before": before + options.get("before", ""), "path": fake_paddle(tmp_path, **paddle)}
    (found, custom), _ = on_host("[discover(built_in_runner=each) for each in (True, False)]", 2, **options)
    assert (found["kind"], found["cards_lie_idle"]) == (kind, idle)
    assert words in found["reason"]
    assert custom["kind"] == "cpu"


def test_a_card_that_the_build_has_no_code_for_is_named_with_the_build_for_it(tmp_path):
    path = fake_paddle(tmp_path, cuda="12.6", architectures=[80, 86, 90])
    (found, _), log = on_host("[discover(built_in_runner=True), seen(None)]", [card(A), card(B, major=12)], path=path)
    assert found["kind"] == "gpu" and "gpu:0" not in log
    assert "gpu:1 may not work" in log and "compute capability 8.0, 8.6, 9.0, not 12.0" in log and "/cu129/" in log
    found, _ = on_host("discover(built_in_runner=True)", [card(B, major=12)], path=path)
    assert (found["kind"], found["cards_lie_idle"]) == ("cpu", True) and "/cu129/" in found["reason"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(**build):
        spec = SimpleNamespace(origin=fake_paddle(tmp_path, **build) / "paddle/__init__.py")
        monkeypatch.setattr("launcher.devices.paddle_build.find_spec", lambda name: spec)

    return install


@pytest.mark.parametrize(
    ("build", "capability", "driver_cuda", "ending"),
    [
        ({}, (9, 0), 13, "stable/cu126/`"),
        ({}, (10, 0), 13, "stable/cu129/`"),
        ({}, (12, 0), 12, "stable/cu129/`"),
        ({}, (8, 0), 11, "update the driver, or build Paddle from source"),
        ({"cuda": "12.6", "architectures": [80, 86]}, (8, 9), 12, None),
        ({"cuda": "12.6", "architectures": [80, 86]}, (9, 0), 12, "stable/cu129/`"),
        ({"cuda": "12.9", "architectures": [90, 120]}, (10, 0), 13, "stable/cu130/ && pip install '.[gpu-cuda13]'`"),
        ({"cuda": "12.9", "architectures": [90, 120]}, (10, 0), 12, "build Paddle from source"),
        ({"cuda": "13.0", "architectures": [90]}, (9, 0), 13, None),
        ({"cuda": "13.0", "architectures": [90]}, (9, 0), 12, "stable/cu126/ && pip install '.[gpu]'`"),
    ],
)
def test_the_advice_suits_the_card_and_its_driver(install, build, capability, driver_cuda, ending):
    install(**build)
    fault = paddle_fault("gpu", [Gpu(capability, driver_cuda)])
    assert fault.endswith(ending) if ending else fault is None


@pytest.mark.parametrize("version", ["2.6.2", "3.2.2", "3.4.0", "3.30.0", "3.4.0.dev20260101", "0.0.0"])
def test_another_release_of_paddle_is_refused_on_the_cpu_too(install, version):
    install(version=version)
    with pytest.raises(Refused, match=r"supports only 3\.3\.x: run `pip uninstall .* 'paddlepaddle==3\.3\.\*'`"):
        require("cpu", built_in_runner=True)
    require("cpu", built_in_runner=False)


@pytest.mark.parametrize(("python", "start"), [((3, 10), "run `pip uninstall"), ((3, 12), "needs Python 3.10")])
def test_the_advice_for_an_xpu_minds_the_python(install, monkeypatch, python, start):
    install()
    monkeypatch.setattr("launcher.devices.paddle_build.sys", SimpleNamespace(version_info=python))
    assert start in paddle_fault("xpu") and paddle_fault("xpu").endswith("stable/xpu-p800/`")


def test_the_installed_paddle_is_recognised():
    import paddle

    kind = "gpu" if paddle.is_compiled_with_cuda() else "xpu" if paddle.is_compiled_with_xpu() else "cpu"
    assert find_paddle().kind == kind and paddle.__version__ in find_paddle().description


def test_a_host_that_offers_no_devices_needs_no_cards():
    for kind in ("cpu", "gpu", "xpu"):
        inventory = take_inventory(kind, [], 4)
        assert (inventory.devices, inventory.environment, read_cards(inventory)) == ([], {}, [])


def test_the_tests_for_real_cards_hold_on_the_doubles():
    environment = os.environ | card_environment("gpu") | nvml_environment() | {"CUDA_VISIBLE_DEVICES": "1,0"}
    command = [sys.executable, "-m", "pytest", "-q", "tests/gpu/test_discovery.py", "-k", "not whole and not reversed"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


XPU_CORE = """
import enum, os
print("a banner of the runtime", flush=True)
assert "XPU_VISIBLE_DEVICES" not in os.environ
from cache_manager.pools import xpuml
xpuml.DEVICE_FILES = xpuml.Path(__file__).parents[2]
def get_xpu_device_version(index): return enum.Enum("XPUVersion", "XPU3").XPU3
def get_xpu_device_used_memory(index): return (5 << 30) * (str(index) in os.environ.get("BUSY_XPUS", "")) + 100 + index
def get_xpu_device_total_memory(index): return 1000
def get_xpu_device_utilization_rate(index): return index
"""


@pytest.fixture
def xpu_host(tmp_path, monkeypatch):
    for name in ("xpu0", "xpu1", "xpu2", "xpuctrl"):
        (tmp_path / name).touch()
    rows = ["XPU0 XPU1 XPU2 CPU NUMA", f"XPU0 X XL XL {FIRST}-{FIRST},900-999 0", "XPU1 XL X XL N/A 0"]
    (tmp_path / "xpu-smi").write_text("\n".join(["#!/bin/sh\ncat <<END", *rows, f"XPU2 XL XL X {LAST} 1", "END"]))
    (tmp_path / "xpu-smi").chmod(0o755)
    monkeypatch.setattr(kunlun, "DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("PYTHONPATH", f"{fake_paddle(tmp_path, xpu='5.0', core=XPU_CORE)}:{ROOT}")
    monkeypatch.setenv("XPU_VISIBLE_DEVICES", "2, 1,0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield
    if kunlun._meter.cache_info().currsize:
        kunlun._meter().communicate(timeout=30)
        kunlun._meter.cache_clear()


def test_xpus_follow_their_variable(xpu_host, monkeypatch):
    inventory = take_inventory("xpu", None, 1)
    assert inventory.environment["XPU_VISIBLE_DEVICES"] == "2,1,0"
    assert inventory.near_cores == {"xpu:0": [LAST], "xpu:2": [FIRST]}
    monkeypatch.delenv("XPU_VISIBLE_DEVICES")
    assert take_inventory("xpu", None, 1).devices == ["xpu:0", "xpu:1", "xpu:2"]
    monkeypatch.setenv("XPU_VISIBLE_DEVICES", "")
    with pytest.raises(Refused, match="hides every card"):
        take_inventory("xpu", None, 1)


def test_xpus_follow_the_runtimes_other_variables_in_its_order(xpu_host, monkeypatch):
    def seen():
        return take_inventory("xpu", None, 1).environment["XPU_VISIBLE_DEVICES"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert seen() == "2,1,0"
    monkeypatch.delenv("XPU_VISIBLE_DEVICES")
    assert seen() == "1"
    monkeypatch.setenv("XPULINK_VISIBLE_DEVICES", "2,0")
    assert seen() == "2,0"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Refused, match="CUDA_VISIBLE_DEVICES='' hides every card"):
        seen()


def test_xpu_readings_come_from_a_helper_that_is_replaced_when_it_dies(xpu_host):
    inventory = take_inventory("xpu", [0], 1)
    reading = [Card("xpu:0", "Kunlunxin XPU3", 102, 1000, 2)]
    assert read_cards(inventory) == reading
    kunlun._meter().kill()
    kunlun._meter().wait()
    assert read_cards(inventory) == [Card("xpu:0", "", None, None, None)]
    assert read_cards(inventory) == reading


def test_xpu_readings_follow_the_management_librarys_own_order(xpu_host, tmp_path, monkeypatch):
    """As in a container that was given the host's cards 1, 2 and 5."""
    (tmp_path / "xpu0").rename(tmp_path / "xpu5")
    build = ["cc", "-shared", "-fPIC", "-o", tmp_path / "libxpuml.so.1", ROOT / "tests/doubles/xpuml.c"]
    subprocess.run(build, check=True, timeout=60)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("XPUML_DOUBLE", "-5-312")
    assert [each.load_percent for each in read_cards(take_inventory("xpu", None, 1))] == [1, 5, 4]


def test_xpus_that_a_scheduler_only_counts_are_taken_from_the_idle_ones(xpu_host, monkeypatch):
    monkeypatch.setattr(xpu_claims, "DEADLINE_S", 0)
    monkeypatch.setenv("BUSY_XPUS", "2")

    def claim(count):
        monkeypatch.setenv("XPU_VISIBLE_DEVICES", "2,1,0")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as Ray leaves it
        return xpu_claims.claim_xpus(count)

    def seen():
        return take_inventory("xpu", None, 1).environment["XPU_VISIBLE_DEVICES"]

    with claim(1):
        assert seen() == "1"
        with pytest.raises(Unusable, match="only 1 of 3 are idle"), claim(2):
            pass
        with claim(1):
            assert seen() == "0"
    monkeypatch.setenv("XPULINK_VISIBLE_DEVICES", "0,1,2")
    with claim(2):
        assert seen() == "0,1"
