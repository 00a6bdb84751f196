"""The snapshot for a terminal of 80 columns. `paddock status` prints these parts, and `paddock top` keeps them live."""

import time
from collections.abc import Iterable
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from launcher.console import printable
from launcher.monitor.figures import age, count, duration, percent, size

Json = dict[str, Any]
_GOOD, _BAD = ("ready", "up"), ("failed", "down", "lost")
_LEVEL_STYLES = {"error": "red", "warning": "yellow"}
_WORD_COLUMNS = ("PROCESS", "REPLICA", "TIER", "HOST", "CARD", "MODEL", "STATE", "DEVICE")
_SILENCE_TO_MARK_S = 2
_SLOW_STEP_FACTOR = 1.5  # over the fastest replica of the same role
_STATUS_EVENTS = 5


def print_status(snapshot: Json) -> None:
    events = event_table(snapshot["events"][-_STATUS_EVENTS:], wrap=True)
    console = Console()
    with console.capture() as capture:
        console.print(spaced([summary(snapshot), *tables(snapshot), exits(snapshot, wrap=True), events]))
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def spaced(parts: Iterable[RenderableType | None]) -> Group:
    return Group(*[each for part in parts if part for each in ("", part)][1:])


def plain(text: object, style: str = "") -> Text:
    """Whatever a child, a host or a client wrote stays text: no markup, no control character."""
    return Text(printable(str(text)).replace("\n", " "), style)


def summary(snapshot: Json) -> Group:
    requests, latency = snapshot["requests"], snapshot["latency"]
    counts = {name: count(value) for name, value in requests.items()}
    counts["cached"] = percent(requests["cached_tokens"], requests["prompt_tokens"] or 1)
    waits = [
        f"{label} {duration(each['p50'])} (p99 {duration(each['p99'])})"
        for label, each in (("first token", latency["first_token_s"]), ("between tokens", latency["between_tokens_s"]))
        if each
    ]
    lines = {
        "requests": "{running} running, {waiting} waiting; {finished} finished, {failed} failed, {cancelled} cancelled",
        "moves": "{hand_offs} handed off, {resumed} resumed, {preemptions} preempted",
        "tokens": "{tokens_per_s}/s out, {prompt_tokens_per_s}/s in; {cached} of {prompt_tokens} prompt tokens cached",
        "latency": ", ".join(waits) or f"no token in the last {latency['window_s']} s",
    }
    title = Text.assemble(plain(snapshot["model"], "bold"), ": ", _state(snapshot["state"]))
    return Group(
        title, *(Text.assemble((f"{label:10}", "dim"), text.format(**counts)) for label, text in lines.items())
    )


def tables(snapshot: Json) -> list[Table | None]:
    return [_replicas(snapshot["replicas"]), _processes(snapshot), _tiers(snapshot), _cards(snapshot["hosts"])]


def exits(snapshot: Json, *, wrap: bool) -> Table | None:
    """What last ended each process, if anything has."""
    rows = [
        (f"{age(snapshot['time'] - last['time'])} ago", plain(f"{each['name']} {last['cause']}"))
        for each in snapshot["cache_managers"] + snapshot["workers"]
        if (last := each["last_exit"])
    ]
    failures = {
        each["failure"]: None for each in snapshot["cache_managers"] + snapshot["workers"] if each["state"] == "failed"
    }
    return _notes("LAST EXIT", rows + [("given up", plain(failure, "red")) for failure in failures], wrap)


def event_table(events: list[Json], *, wrap: bool) -> Table | None:
    rows = [
        (
            time.strftime("%H:%M:%S", time.localtime(each["time"])),
            plain(each["text"], _LEVEL_STYLES.get(each["level"], "")),
        )
        for each in events
    ]
    return _notes("EVENTS", rows, wrap)


def _replicas(replicas: list[Json]) -> Table | None:
    def step(replica: Json) -> Text:
        peers = [each["step_s"] for each in replicas if each["role"] == replica["role"] and each["step_s"]]
        is_slow = replica["step_s"] and replica["step_s"] > _SLOW_STEP_FACTOR * min(peers)
        return Text(duration(replica["step_s"]), "yellow" if is_slow else "")

    return _table(
        {
            "REPLICA": each["name"],
            "STATE": _state(each["state"]),
            "RUNNING": each["running"],
            "WAITING": each["waiting"],
            "OUT/S": count(each["tokens_per_s"]),
            "IN/S": count(each["prompt_tokens_per_s"]),
            "STEP": step(each),
            "POOL": percent(each["cache_fill"]),
            "RESTARTS": each["restarts"],
        }
        for each in replicas
    )


def _processes(snapshot: Json) -> Table | None:
    launcher = snapshot["launcher"] | {"name": "launcher", "state": "up"}
    spares = [spare | {"name": "spare"} for spare in snapshot["spares"]]
    processes = [launcher, *snapshot["cache_managers"], *snapshot["workers"], *spares]
    rows = []
    for host in snapshot["hosts"]:
        if len(snapshot["hosts"]) > 1:
            rows.append({"PROCESS": plain(f"on {host['name']}", "cyan"), "STATE": _state(host["state"])})
        rows += [_process(each) for each in processes if each["node"] == host["name"]]
    return _table(rows)


def _process(process: Json) -> Json:
    silent_s = process.get("silent_s")
    return {
        "PROCESS": process["name"],
        "STATE": _state(process["state"]),
        "DEVICE": process.get("device", "-"),
        "PID": process["pid"] or "-",
        "UP": age(process.get("uptime_s")),
        "CPU": percent(process["cpu_percent"], 100),
        "MEMORY": size(process["memory_bytes"]),
        "SILENT": Text(age(silent_s), "bold red" if (silent_s or 0) >= _SILENCE_TO_MARK_S else ""),
    }


def _tiers(snapshot: Json) -> Table | None:
    stores = [each["store"] for each in snapshot["cache_managers"] if each["store"]]
    store = Text.assemble("store ", _state(min(each["state"] for each in stores))) if stores else "store"
    return _table(
        {
            "TIER": store if each["tier"] == "store" else each["tier"],
            "SIZE": size(each["bytes"]),
            "LEASED": percent(each["used"]),
            "FILL": percent(each["fill"]),
            "HIT RATE": percent(each["hit_rate"]),
            "TOKENS HIT": count(each["hit_tokens"]),
            "READ": size(each["read_bytes"]),
            "WRITTEN": size(each["written_bytes"]),
        }
        for each in snapshot["tiers"]
    )


def _cards(hosts: list[Json]) -> Table | None:
    return _table(
        {
            "HOST": host["name"],
            "CARD": card["device"],
            "MODEL": card["name"],
            "USED": size(card["used_bytes"]),
            "MEMORY": size(card["total_bytes"]),
            "LOAD": percent(card["load_percent"], 100),
        }
        for host in hosts
        for card in host["cards"]
    )


def _state(state: str) -> Text:
    return plain(state, "green" if state in _GOOD else "bold red" if state in _BAD else "yellow")


def _table(rows: Iterable[Json]) -> Table | None:
    """Where room is short, names fold onto a second line, and figures stay whole."""
    rows = list(rows)
    headers = list({header: None for row in rows for header in row})
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers:
        is_name = header in ("PROCESS", "REPLICA", "HOST", "MODEL")
        table.add_column(
            header, justify="left" if header in _WORD_COLUMNS else "right", no_wrap=not is_name, overflow="fold"
        )
    for row in rows:
        cells = [row.get(header, "") for header in headers]
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in cells))
    return table if rows else None


def _notes(title: str, rows: list[tuple[str, Text]], wrap: bool) -> Table | None:
    table = Table(box=None, pad_edge=False, expand=True, header_style="dim")
    table.add_column(title, style="dim", width=10, no_wrap=True)
    table.add_column(ratio=1, no_wrap=not wrap, overflow="fold" if wrap else "ellipsis")
    for row in rows:
        table.add_row(*row)
    return table if rows else None
