"""The whole model on a real card."""

from functools import partial

import pytest

from tests.cluster.harness import TINY, Server, paddock
from tests.gpu.model_contract import *  # noqa: F403
from tests.gpu.paddles import with_paddle_for_gpu


@pytest.fixture(scope="module")
def serve(cards):
    return partial(Server, device="gpu", env=with_paddle_for_gpu())


def test_paddock_check_passes():
    done = paddock("check", TINY, "--device", "gpu", "--device-ids", "0", env=with_paddle_for_gpu())
    print(done.stdout)
    assert done.returncode == 0, done.stderr
