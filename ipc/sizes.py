"""Counts of bytes, as people read them."""


def readable(size_bytes: float, *, short: bool = False) -> str:
    """Such as `150.5 MiB`. A short one, for a live table, has at most three digits."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size_bytes < (999.5 if short else 1024) or unit == "TiB":
            break
        size_bytes /= 1024
    is_whole = unit == "B" or (short and size_bytes >= 9.95)
    return f"{size_bytes:.{0 if is_whole else 1}f} {unit}"
