"""Kunlunxin XPU cards, from their device files, `xpu-smi`, and a helper process that has Paddle."""

import json
import os
import re
import select
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from ipc.command import Process, python_command, run, start, stop
from launcher.devices.found import VISIBLE_DEVICES, Absent, Found, select_visible

DEVICE_FILES = Path("/dev")
# Paddle waits 10 s before it fails an allocation, which would pass for a hang. It does not accept 0.
ENVIRONMENT = {"FLAGS_gpu_allocator_retry_time": "1"}
_DEADLINE_S = 30.0
# The first of these that is set counts.
_VARIABLES = ("XPULINK_VISIBLE_DEVICES", VISIBLE_DEVICES["xpu"], VISIBLE_DEVICES["gpu"])


def find_cards() -> list[Found]:
    """The cards that the runtime's variables leave, in their order."""
    count = sum(1 for path in DEVICE_FILES.glob("xpu*") if re.fullmatch("xpu[0-9]+", path.name))
    if not count:
        raise Absent(f"there is no {DEVICE_FILES}/xpu0")
    given = [name for name in _VARIABLES if name in os.environ]
    empty = [name for name in given if not os.environ[name].strip()]  # Paddle then sees no card, whatever the rest say.
    rows, variable = _topology(), [*empty, *given, VISIBLE_DEVICES["xpu"]][0]
    cards = {str(index): Found(str(index), _near_cores(rows, index)) for index in range(count)}
    return select_visible(variable, os.environ.get(variable, ",".join(cards)), cards.get)


def read_cards(identities: list[str]) -> list[tuple[str, int | None, int | None, int | None]]:
    """Each card's name, used and total bytes, and load in percent. They are unknown while the helper fails."""
    meter = _meter()
    assert meter.stdin and meter.stdout
    with suppress(OSError, ValueError):
        meter.stdin.write(" ".join(identities).encode() + b"\n")
        if select.select([meter.stdout], [], [], _DEADLINE_S)[0]:
            return [tuple(reading) for reading in json.loads(meter.stdout.readline())]
    stop_meter()
    return [("", None, None, None) for _ in identities]


def stop_meter() -> None:
    meter = _meter()
    _meter.cache_clear()
    stop(meter)


def show_only(identities: list[str]) -> None:
    """Let this process's children see only these cards. Each variable that is set gets the same list."""
    for name in _VARIABLES:
        if name == VISIBLE_DEVICES["xpu"] or name in os.environ:
            os.environ[name] = ",".join(identities)


def describe_driver() -> str:
    versions = re.findall(r"(?:Driver|Runtime|XPU-RT) Version: *[0-9.]+", _xpu_smi())
    return ", ".join(versions) or "Kunlunxin; `xpu-smi` gives no version"


@cache
def _meter() -> Process:
    """It sees every card, so that a card's number is its identity. It ends when its input closes."""
    return start(
        python_command("worker.xpu_meter"),
        tied=False,  # Each reading has a thread of its own, and the meter serves them all.
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")},
        start_new_session=True,
    )


def _xpu_smi(*arguments: str) -> str:
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        ended = run(["xpu-smi", *arguments], _DEADLINE_S)
        ended.check_returncode()
        return ended.stdout.decode()
    return ""


def _topology() -> list[str]:
    """One row for each card, in the runtime's order."""
    return _xpu_smi("topo", "-mo" if os.environ.get("CUDA_DEVICE_ORDER") == "OAM_ID" else "-m").splitlines()[1:]


def _near_cores(rows: list[str], index: int) -> list[int]:
    """A row's last column but one holds ranges, such as 0-51,104-155."""
    with suppress(IndexError, ValueError):
        ranges = [[int(end) for end in each.split("-")] for each in rows[index].split()[-2].split(",")]
        return [core for ends in ranges for core in range(ends[0], ends[-1] + 1)]
    return []
