"""The pool contract on CPU, on XPU where there is one, and on doubles of both kinds of card."""

import os
import subprocess
import sys

import pytest

from tests.cluster.harness import ROOT
from tests.doubles.cards import card_environment
from tests.pools.contract import *  # noqa: F403


@pytest.fixture
def devices():
    """On a machine with XPUs: `POOL_DEVICES=xpu:0,xpu:1 pytest tests/pools/test_contract.py`."""
    return os.environ.get("POOL_DEVICES", "cpu:0,cpu:1").split(",")


@pytest.mark.parametrize("kind", ["gpu", "xpu"])
def test_on_doubles(kind):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not test_on_doubles"]
    command += [__file__, f"tests/pools/{kind}_faults.py"]
    environment = os.environ | card_environment(kind) | {"POOL_DEVICES": f"{kind}:0,{kind}:1"}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # They take longer to import than these tests to run.
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
