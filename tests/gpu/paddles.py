"""Which Paddle the model runs on in these tests: a real build for GPU, or else the double over PyTorch."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from ipc.errors import Refused
from launcher.devices.inventory import take_inventory
from launcher.devices.paddle_build import find_paddle

DOUBLE = Path(__file__).with_name("double")


def with_double():
    """The variables that give a cluster's processes the double."""
    if not find_spec("torch"):
        pytest.skip("needs PyTorch, or Paddle for GPU")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(DOUBLE), os.environ.get("PYTHONPATH")]))}


def with_paddle_for_gpu():
    build = find_paddle()
    return {} if build and build.kind == "gpu" else with_double()


def describe(rehearse):
    """For run.py: prints the variables as JSON, or exits with what the machine lacks."""
    try:
        if not rehearse:
            take_inventory("gpu", None, 1)
        variables = with_double() if rehearse else with_paddle_for_gpu()
    except Refused as refusal:
        sys.exit(f"{refusal} --rehearse runs what it can without one.")
    except pytest.skip.Exception as lack:
        sys.exit(f"This {lack}.")
    print("The model runs on", "a double of Paddle over PyTorch." if variables else "Paddle.", file=sys.stderr)
    print(json.dumps(variables))
