"""`pytest tests/gpu` needs an NVIDIA card and the gpu extra, but no Paddle and no network."""

import pytest

from ipc.errors import Refused
from launcher.devices.inventory import take_inventory


@pytest.fixture(scope="session", autouse=True)
def inventory():
    """Every test here is skipped without it. Taking it creates no context."""
    try:
        return take_inventory("gpu", None, 1)
    except Refused as refusal:
        pytest.skip(f"needs an NVIDIA card: {refusal}")


@pytest.fixture(scope="module", autouse=True)
def cards(inventory):
    """Such as ["gpu:0"]. The test and its children see the cards as a cluster's processes do."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in inventory.environment.items():
            patch.setenv(name, value)
        yield inventory.devices
