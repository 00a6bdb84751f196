"""The status and other tables, as the command line prints them."""

from typing import Any

from launcher.console import printable


def format_status(snapshot: dict[str, Any]) -> str:
    managers, workers = snapshot["cache_managers"], snapshot["workers"]
    fields = ["name", "state", "pid", "restarts", "device", "running", "computed_prompt_tokens", "generated_tokens"]
    processes = [[each.get(field) for field in fields] for each in (*managers, *workers)]
    pools = [
        [manager["name"], *(pool[field] for field in ("tier", "device", "blocks", "used_blocks", "cached_blocks"))]
        for manager in managers
        for pool in manager["pools"]
    ]
    notes = [
        f"{each['name']}: store {each['store']['backend']} is {each['store']['state']}"
        for each in managers
        if each["store"]
    ]
    notes += dict.fromkeys(each["failure"] for each in (*managers, *workers) if each["failure"])
    parts = [
        printable(f"{snapshot['model']}: {snapshot['state']}"),
        table(["PROCESS", "STATE", "PID", "RESTARTS", "DEVICE", "RUNNING", "TOKENS IN", "TOKENS OUT"], processes),
        table(["POOL OWNER", "TIER", "DEVICE", "BLOCKS", "USED", "CACHED"], pools),
        printable("\n".join(notes)),
    ]
    return "\n\n".join(filter(None, parts))


def table(header: list[str], rows: list[list[Any]]) -> str:
    cells = [header, *([printable("-" if value in (None, "") else str(value)) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
    return "\n".join(lines) if rows else ""
