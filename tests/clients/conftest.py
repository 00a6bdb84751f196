import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def programs():
    """The folder of the clients' programs."""
    if not (folder := os.environ.get("PADDOCK_TEST_CLIENTS")):
        pytest.skip("PADDOCK_TEST_CLIENTS is not set")
    return Path(folder).absolute() / "bin"
