"""Hosts as they are written in URLs."""


def bracketed(host: str) -> str:
    """An IPv6 address gets brackets, so that a port can follow it. Anything else stays as it is."""
    return f"[{host}]" if host.count(":") > 1 and "[" not in host else host
