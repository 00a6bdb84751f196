"""The tests that a GPU gets, on the CPU, so that the double of Paddle is proven before a card's time is spent on it."""

import os
import subprocess
import sys

import pytest

from tests.cluster.harness import ROOT, Server
from tests.gpu.model_contract import *  # noqa: F403
from tests.gpu.paddles import with_double

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def serve():
    def on_the_cpu(model, device_ids=None, **flags):
        return Server(model, device="cpu", env=with_double() | {"PADDOCK_KERNELS": "paddle"}, **flags)

    return on_the_cpu


def test_the_gpus_op_set_gives_the_reference_answers_on_the_double():
    """With the CUDA kernels emulated."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/unit/test_card_ops.py", "-m", "", "-k", "gpu"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | with_double(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
