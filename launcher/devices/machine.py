"""The cores and memory that this process may really use, a container's limits included."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def allowed_cores(root: Path = Path("/")) -> list[int]:
    """In order of NUMA node, so that neighbours in the list share memory."""

    def node(core: int) -> list[int]:
        return [int(path.name[4:]) for path in (root / f"sys/devices/system/cpu/cpu{core}").glob("node[0-9]*")]

    return sorted(os.sched_getaffinity(0), key=lambda core: (node(core), core))


def usable_cores(root: Path = Path("/")) -> int:
    """How many threads can be busy at once. A CPU quota limits their time, and leaves open where they run."""
    count = len(os.sched_getaffinity(0))
    for folder in _cgroups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    count = min(count, max(1, quota // period))
    return count


def free_memory(root: Path = Path("/")) -> int:
    free = int(psutil.virtual_memory().available)
    for folder in _cgroups(root, "memory"):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with suppress(OSError, ValueError):  # no such file, or "max"
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                page_cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                free = min(free, _left(folder, limit, usage) + page_cache)
    return max(free, 0)


def free_swap(root: Path = Path("/")) -> int:
    free = int(psutil.swap_memory().free)
    for folder in _cgroups(root, "memory"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            free = min(free, _left(folder, "memory.swap.max", "memory.swap.current"))
        with suppress(OSError, ValueError):  # The older control groups limit memory and swap together.
            both = _left(folder, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")
            free = min(free, both - _left(folder, "memory.limit_in_bytes", "memory.usage_in_bytes"))
    return max(free, 0)


def _left(folder: Path, limit: str, usage: str) -> int:
    return int((folder / limit).read_text()) - int((folder / usage).read_text())


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and its ancestors, each of which may set a limit."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (path, *path.parents))
