"""The tests that a GPU gets, on the CPU, so that the double of Paddle is proven before a card's time is spent on it."""

import pytest

from tests.cluster.harness import Server
from tests.gpu.model_contract import *  # noqa: F403
from tests.gpu.paddles import with_double

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def serve():
    def on_the_cpu(model, device_ids=None, **flags):
        return Server(model, device="cpu", env=with_double() | {"PADDOCK_KERNELS": "paddle"}, **flags)

    return on_the_cpu
