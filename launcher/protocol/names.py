"""What the children are called, in messages, logs and the status."""


def worker_name(replica: str, rank: int) -> str:
    return f"{replica}.{rank}"


def manager_name(role: str, node: str = "") -> str:
    return f"cache-{role}@{node}" if node else f"cache-{role}"
