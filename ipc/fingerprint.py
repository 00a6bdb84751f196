"""Tells, without reading them, whether a checkpoint's weights have been replaced."""

from pathlib import Path


def fingerprint(folder: Path) -> dict[str, list[int]]:
    stats = {path.name: path.stat() for path in sorted(folder.glob("*.safetensors")) if path.exists()}
    return {name: [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for name, stat in stats.items()}
