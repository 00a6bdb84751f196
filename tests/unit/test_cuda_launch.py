"""Loading and launching the kernels through the real cuda-bindings, on a double of the driver's library."""

import os
import subprocess
import sys

import pytest
from cuda.bindings import nvrtc

from tests.cluster.harness import ROOT
from worker.ops.cuda.cubins import kept_or_compiled

NVRTC = nvrtc.nvrtcVersion()[1]
LAUNCH = """
from worker.ops.cuda.kernels import Kernels
from worker.ops.cuda.module import Modules
from worker.ops.interface import Geometry
kernels = Kernels(Geometry(1, 1, 16, 16, 1e-6), Modules(1, 0x5555AAAA0000).load)
kernels.rms_norm(0x7F0000000010, 2, 3, 5, 64)
kernels.gate(6, 7, 8, 1 << 33)
"""
STEPS = """
import numpy as np
from worker.ops.cuda import module, sampling, stream, transfers
from worker.ops.interface import Geometry
geometry, modules = Geometry(1, 1, 16, 16, 1e-6), module.Modules(1, 0xAA00000000)
with modules.compiling([sampling.sampling_program(geometry)]):
    copies = transfers.Transfers(stream.CudaStream(0xAA00000000))
module.compile_program = lambda *_: 1 / 0
copies.send(0x7F00000010, np.frombuffer(b"draws", np.uint8))
sampling.SamplingKernels(geometry, modules.load).sample(sampling.Buffers(1, 4, 0, 0), 256, 2, 200, 3)
ids, first, second = copies.fetch(0x7F00000020, 3), copies.end_step(), copies.end_step()
first()
assert ids.tobytes() == b"xxx"
copies.finish()
module.Modules(1, 0).load(sampling.sampling_program(geometry))  # as a restarted worker does
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libcuda")
    subprocess.check_call(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", ROOT / "tests/doubles/libcuda.c"])

    def run(cuda_version, script=LAUNCH):
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
        environment = os.environ | {"LD_LIBRARY_PATH": path, "CUDA_DOUBLE_VERSION": str(cuda_version)}
        environment["XDG_CACHE_HOME"] = str(folder)
        command = [sys.executable, "-c", script]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120)

    return run


def test_the_driver_gets_each_launch_as_it_was_meant(launch):
    done = launch(1000 * NVRTC)
    assert done.stdout.splitlines() == [
        "rms_norm on card 1, stream 5555aaaa0000: 5x1x1 of 128x1x1; 7f0000000010 2 3 40",
        f"gate on card 1, stream 5555aaaa0000: {1 << 23}x1x1 of 128x1x1; 6 7 8 200000000",
    ], done.stderr


def test_a_step_is_copied_sampled_and_awaited_on_one_stream_with_a_program_compiled_ahead(launch):
    done = launch(1000 * NVRTC, STEPS)
    assert done.stdout.splitlines() == [
        "draws to 7f00000010 on aa00000000",
        "sample on card 1, stream aa00000000: 128x1x1 of 1024x1x1; 1 2 3 4",
        "3 from 7f00000020 on aa00000000",
        "event 1 on aa00000000",
        "event 2 on aa00000000",
        "wait for 1",
        "event 1 on aa00000000",
        "wait for 1",
    ], done.stderr
    assert done.returncode == 0, done.stderr


def test_a_program_is_compiled_again_only_if_its_key_differs_or_its_file_is_of_no_use(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [kept_or_compiled("a", lambda each=each: each) for each in (b"first", b"second")] == [b"first"] * 2
    (file,) = tmp_path.glob("paddock/*/*")
    assert kept_or_compiled("b", lambda: b"other") == b"other"
    file.write_bytes(file.read_bytes()[:-1])
    assert [kept_or_compiled("a", lambda each=each: each) for each in (b"third", b"fourth")] == [b"third"] * 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # It is no folder.
    assert kept_or_compiled("a", lambda: b"fifth") == b"fifth"


def test_a_driver_older_than_nvrtc_is_refused_with_the_way_out(launch):
    done = launch(1000 * (NVRTC - 1) + 80)
    assert f"Refused: NVRTC {NVRTC} is installed, but the driver runs only code for CUDA {NVRTC - 1}" in done.stderr
    assert "pip uninstall -y nvidia-cuda-nvrtc" in done.stderr and not done.stdout
