"""The rows that need no process of their own: what is installed, and what each device is."""

import platform
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from ipc.sizes import readable
from ipc.version import VERSION
from launcher.cli.check.findings import Finding
from launcher.devices.cards import read_cards
from launcher.devices.discovery import VENDORS
from launcher.devices.found import Absent
from launcher.devices.inventory import Inventory
from launcher.devices.machine import allowed_cores, free_memory
from launcher.devices.paddle_build import find_paddle, paddle_fault

_SHM_BYTES = 1 << 30  # what NCCL's manual asks of a container


def host() -> Finding:
    versions = f"Paddock {VERSION}, Python {platform.python_version()}, {platform.platform()}"
    return Finding("host", "ok", versions)


def paddle(kind: str) -> Finding:
    build, gpus = find_paddle(), []
    if kind in VENDORS:
        with suppress(Absent):  # The next row says so.
            gpus = [card.gpu for card in VENDORS[kind].find_cards() if card.gpu]
    detail = build.description if build else "not installed"
    if fault := paddle_fault(kind, gpus):
        return Finding("Paddle", "failed", detail, f"The built-in models cannot run on {kind}, as {fault}.")
    return Finding("Paddle", "ok", detail)


def devices(inventory: Inventory) -> Iterator[Finding]:
    if inventory.kind not in VENDORS:
        quota = f", a quota of {inventory.quota}" if inventory.quota else ""
        yield Finding("cpu", "ok", f"cores {_ranges(allowed_cores())}{quota}, {readable(free_memory())} of memory free")
        return
    vendor = VENDORS[inventory.kind]
    yield Finding("driver", "ok", vendor.describe_driver())
    visible = vendor.find_cards()
    for card in read_cards(inventory):
        found = visible[int(card.device.partition(":")[2])]
        parts = [f"{card.name} ({found.identity})".strip()]
        if card.used_bytes is not None and card.total_bytes:
            parts.append(f"{readable(card.used_bytes)} of {readable(card.total_bytes)} used")
        if card.load_percent is not None:
            parts.append(f"load {card.load_percent}%")
        parts.append(f"near cores {_ranges(inventory.near_cores.get(card.device, [])) or 'unknown'}")
        advice = f"It may not work, as {', and '.join(found.faults)}." if found.faults else ""
        yield Finding(card.device, "warning" if advice else "ok", ", ".join(parts), advice)


def shared_memory(inventory: Inventory) -> Finding:
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:
        free = 0
    if inventory.kind == "cpu" or len(inventory.devices) < 2:
        return Finding("/dev/shm", "ok", f"{readable(free)} free, and only collectives between cards use it")
    if free >= _SHM_BYTES:
        return Finding("/dev/shm", "ok", f"{readable(free)} free")
    advice = "Collectives may need 1 GiB: give Docker --shm-size=1g, or mount a Memory emptyDir there on Kubernetes."
    return Finding("/dev/shm", "warning", f"only {readable(free)} free", advice)


def _ranges(cores: list[int]) -> str:
    runs = [[core for _, core in run] for _, run in groupby(enumerate(sorted(cores)), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
