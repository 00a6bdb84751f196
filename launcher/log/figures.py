"""Figures, short enough for a table. An unknown one is a dash."""

import sys

from ipc.sizes import readable

_LEVELS, _ASCII_LEVELS = "·▁▂▃▄▅▆▇█", "._-~=+*%#"


def count(value: float | None) -> str:
    if value is None:
        return "-"
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 10 * size:
            return f"{value / size:.0f}{unit}"
    return f"{value:.0f}" if value >= 10 or value == int(value) else f"{value:.1f}"


def size(value: float | None) -> str:
    return readable(value, short=True) if value else count(value)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:
        decimals = 1 if seconds < 0.00995 else 0
        return f"{seconds * 1000:.{decimals}f} ms"
    return f"{seconds:.1f} s" if seconds < 60 else age(seconds)


def age(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, length, minor, minor_length in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        if seconds >= length:
            return f"{int(seconds // length)}{unit}{int(seconds % length // minor_length):02d}{minor}"
    return f"{int(max(seconds, 0))}s"


def percent(share: float | None, whole: float = 1) -> str:
    return "-" if share is None else f"{share / whole:.0%}"


def sparkline(values: list[float | None], top: float) -> str:
    """Zero and unknown are dots, so that a pause stands out from a slow second."""
    levels = _LEVELS if sys.stdout.encoding.lower().startswith("utf") else _ASCII_LEVELS
    dot, bars = levels[0], levels[1:]
    return "".join(bars[round(value / top * (len(bars) - 1))] if value else dot for value in values)
