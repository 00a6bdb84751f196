"""The kernels' own tests again, on a build with AddressSanitizer and UBSan. It needs gcc, and takes some minutes."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
FLAGS = "-std=gnu11 -O1 -g1 -ffp-contract=off -Wno-psabi -fsanitize=address,undefined -fno-sanitize-recover=all"
OVERRUN = """
import paddle
from tests.unit.test_kernels import SMALL, choice, make_linear
ops = choice.make_ops("plain", SMALL, 1)
ops.project_into(paddle.ones([3, 5]), make_linear(ops, 0, 7, 5), paddle.ones([20]), False)  # one short
ops.wait()
"""


@pytest.fixture(scope="module")
def sanitized_python(tmp_path_factory):
    copy = tmp_path_factory.mktemp("sanitized")
    for name in ("worker", "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    native = copy / "worker/ops/native"
    build = ["gcc", *FLAGS.split(), "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", *native.glob("*.c")]
    subprocess.run([*build, "-o", native / "_kernels.so", "-lm"], check=True)
    # The runtime must come first, and must find the C++ library's `throw`, which Paddle uses, when it starts.
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "PYTHONPATH": f"{copy}:{ROOT}",
        "LD_PRELOAD": " ".join(libraries),
        "LD_LIBRARY_PATH": str(Path(find_spec("paddle").origin).with_name("libs")),  # Its `dlopen` ignores RUNPATH.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",  # Python and Paddle do both, at exit.
        "FLAGS_use_system_allocator": "1",  # Each tensor is then an allocation of its own, with guards around it.
    }

    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=copy, env=environment, capture_output=True, text=True)

    return run


def test_a_write_just_past_a_tensor_is_seen(sanitized_python):
    assert "heap-buffer-overflow" in sanitized_python("-c", OVERRUN).stderr


def test_the_kernels_stay_in_bounds_and_do_nothing_undefined(sanitized_python):
    files = [
        f"tests/unit/test_{name}.py"
        for name in ("kernels", "quantized_kernels", "sampler", "tower_kernels", "odd_shapes")
    ]
    ran = sanitized_python("-m", "pytest", "-xq", "--capture=sys", "-m", "", *files)
    assert ran.returncode == 0, ran.stdout[-4000:] + ran.stderr[:8000]
