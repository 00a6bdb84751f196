"""Builds nvml.c, and describes cards to it. The card on line `i` uses `i + 1` of its 80 GiB, at a load of `10 i`%."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path
from uuid import UUID


def card(uuid, *, near=(), major=9, compute_mode=0, allowed=True):
    high, low = divmod(sum(1 << core for core in near), 1 << 64)
    return f"{uuid} -1 -1 -1 {major} {compute_mode} {int(allowed)} {low} {high}"


def mig(uuid, slot, gpu_instance, compute_instance=0):
    """A part of the card before it."""
    return f"{uuid} {slot} {gpu_instance} {compute_instance} 0 0 1 0 0"


def nvml_environment(cards=2, driver="580.65.06"):
    """For a new process. `cards` is a number or a list of lines, and an empty `driver` is one that is not loaded."""
    lines = [card(f"GPU-{UUID(int=index + 1 << 96)}") for index in range(cards)] if isinstance(cards, int) else cards
    return {"LD_LIBRARY_PATH": _build().name, "NVML_DOUBLE": "\n".join(lines), "NVML_DOUBLE_DRIVER": driver}


@cache
def _build():
    folder = tempfile.TemporaryDirectory()
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", f"{folder.name}/libnvidia-ml.so.1", source], check=True, timeout=60)
    return folder
