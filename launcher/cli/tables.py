"""The snapshot for a terminal of 80 columns. `paddock status` prints these parts, and `paddock top` keeps them live."""

import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from launcher.cli.layout import Row, Styled, labelled, spaced, styled, table, unstyled
from launcher.log.figures import age, count, duration, percent, size

Json = dict[str, Any]
_STATE_STYLES = {"ready": "green", "up": "green", "failed": "red", "down": "red"}
_LEVEL_STYLES = {"error": "red", "warning": "yellow"}
_MOST_EXITS = 4
_SILENCE_TO_MARK_S = 2
_SLOW_STEP_FACTOR = 1.5  # over the fastest replica of the same role
_STATUS_WIDTH, _STATUS_EVENTS, _STATUS_LINES_PER_NOTE = 80, 5, 4


def print_status(snapshot: Json) -> None:
    room = (_STATUS_WIDTH, _STATUS_LINES_PER_NOTE)
    newest = events(snapshot["events"][-_STATUS_EVENTS:], *room)
    print(as_shown("\n".join(spaced([summary(snapshot, *room), exits(snapshot, *room), *tables(snapshot), newest]))))


def as_shown(text: str) -> str:
    return text if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else unstyled(text)


def summary(snapshot: Json, width: int, most_lines: int) -> list[str]:
    requests, latency = snapshot["requests"], snapshot["latency"]
    counts = {name: count(value) for name, value in requests.items()}
    waits = [
        f"{label} {duration(each['p50'])} (p99 {duration(each['p99'])})"
        for label, each in (("first token", latency["first_token_s"]), ("between tokens", latency["between_tokens_s"]))
        if each
    ]
    texts = {
        "requests": "{running} running, {waiting} waiting; {finished} finished, {failed} failed, {cancelled} cancelled",
        "moves": "{hand_offs} handed off, {resumed} resumed, {preemptions} preempted",
        "tokens": "{tokens_per_s}/s out, {prompt_tokens_per_s}/s in",
        "latency": ", ".join(waits) or f"no token in the last {latency['window_s']} s",
    }
    if requests["prompt_tokens"]:
        counts["cached"] = percent(requests["cached_tokens"], requests["prompt_tokens"])
        texts["tokens"] += "; {cached} of {prompt_tokens} prompt tokens cached"
    if drafted := requests.get("draft_tokens"):
        counts["kept"] = percent(requests["kept_draft_tokens"], drafted)
        texts["drafts"] = "{kept_draft_tokens} of {draft_tokens} drafted tokens kept ({kept})"
    model, room = styled(snapshot["model"]), width - len(": degraded")
    title = f"{styled(model if len(model) <= room else '...' + model[3 - room :], 'bold')}: {_state(snapshot['state'])}"
    lines = [labelled(label, text.format(**counts), width, most_lines) for label, text in texts.items()]
    if version := snapshot.get("version"):  # A launcher from before an upgrade gives none.
        text = f"{version}, with the weights {snapshot['weights']}" if snapshot["weights"] else version
        if quantization := snapshot.get("quantization"):
            text += f", quantized as {quantization}"
        lines.append(labelled("version", text, width, most_lines))
    if autoscale := snapshot.get("autoscale"):
        lines += [labelled(label, text, width, most_lines) for label, text in _autoscale(autoscale)]
    if update := snapshot.get("update"):
        lines.append(labelled("update", _update(update), width, most_lines, "red" if update["error"] else ""))
    if drained := snapshot.get("drained"):
        lines.append(labelled("drained", ", ".join(drained), width, most_lines, "yellow"))
    if dropped := snapshot.get("dropped_log_lines"):
        lines.append(labelled("log", f"{count(dropped)} line(s) could not be written", width, most_lines, "yellow"))
    if missing := snapshot["missing_replicas"]:
        text = f"{missing} replica(s), until a host joins{' or a device is undrained' if drained else ''}"
        lines.insert(0, labelled("missing", text, width, most_lines, "red"))
    links = [(each["name"], source) for each in snapshot["cache_managers"] for source in each.get("blocked_links", [])]
    if links:
        text = "; ".join(f"{name} gets no KV from {source}" for name, source in links)
        lines.insert(0, labelled("blocked", text, width, most_lines, "red"))
    if (state := snapshot.get("controller", {}).get("state")) in ("silent", "restarting"):
        text = f"the controller is {state}: replicas and pools are as last seen"
        lines.insert(0, labelled("stale", text, width, most_lines, "red"))
    return [title, *(line for each in lines for line in each)]


def tables(snapshot: Json) -> list[list[str]]:
    return [table(rows(snapshot)) for rows in (_replicas, _tenants, _processes, _tiers, _cards)]


def exits(snapshot: Json, width: int, most_lines: int) -> list[str]:
    """Why the processes that ended last did so, and why a replica was given up."""
    processes, lines = _children(snapshot), []
    ended = [each["last_exit"] | {"name": each["name"]} for each in processes if each.get("last_exit")]
    for last in sorted(ended, key=lambda each: -each["time"])[:_MOST_EXITS]:
        lines += labelled(age(snapshot["time"] - last["time"]), f"{last['name']} {last['cause']}", width, most_lines)
    for failure in dict.fromkeys(each["failure"] for each in processes if each["state"] == "failed"):
        lines += labelled("given up", failure, width, most_lines, "red")
    return [styled("AGO       LAST EXIT", "dim"), *lines] if lines else []


def events(newest: list[Json], width: int, most_lines: int) -> list[str]:
    lines = []
    for event in newest:
        lines += labelled(clock(event["time"]), event["text"], width, most_lines, _LEVEL_STYLES.get(event["level"], ""))
    return [styled("TIME      EVENT", "dim"), *lines] if lines else []


def clock(unix_time: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(unix_time))


def _update(update: Json) -> str:
    text = f"{update['state'].replace('_', ' ')}, to {update['model']}"
    if update["state"] in ("rolling", "rolling_back"):
        text += f"; {update['replaced']} of {update['replicas']} replica(s) have it"
    return f"{text}. {update['error']}" if update["error"] else text


def _autoscale(autoscale: Json) -> Iterator[tuple[str, str]]:
    roles = (f"{role} has {each['replicas']} and wants {each['desired']}" for role, each in autoscale["roles"].items())
    yield "autoscale", ", ".join(roles) + (f"; holding: {autoscale['holding']}" if autoscale["holding"] else "")
    if last := autoscale["last_decision"]:
        split = " and ".join(f"{replicas} {role}" for role, replicas in last["to"].items())
        yield "decided", f"{age(last['ago_s'])} ago, on {split}: {last['reason']}"


def _children(snapshot: Json) -> list[Json]:
    """A launcher from before an upgrade has no controller and no front ends."""
    control = []
    if controller := snapshot.get("controller"):
        control.append(controller)
        if spare := controller["spare"]:
            control.append(spare | {"name": "  its spare"})
    return [*control, *snapshot.get("front_ends", []), *snapshot["cache_managers"], *snapshot["workers"]]


def _replicas(snapshot: Json) -> Iterator[Row]:
    for replica in snapshot["replicas"]:
        steps = [each["step_s"] for each in snapshot["replicas"] if each["role"] == replica["role"] and each["step_s"]]
        is_slow = replica["step_s"] and replica["step_s"] > _SLOW_STEP_FACTOR * min(steps)
        yield {
            "REPLICA": replica["name"],
            "STATE": _state(replica["state"]),
            "RUNNING": replica["running"],
            "WAITING": replica["waiting"],
            "OUT/S": count(replica["tokens_per_s"]),
            "IN/S": count(replica["prompt_tokens_per_s"]),
            "STEP": styled(duration(replica["step_s"]), "yellow" if is_slow else ""),
            "POOL": percent(replica["cache_fill"]),
            "RESTARTS": replica["restarts"],
        }


def _tenants(snapshot: Json) -> Iterator[Row]:
    for tenant in snapshot.get("tenants", []):  # A launcher from before an upgrade gives none.
        yield {
            "TENANT": tenant["name"] if len(tenant["name"]) <= 16 else tenant["name"][:13] + "...",
            "WEIGHT": f"{tenant['weight']:.3g}" if tenant["weight"] else "-",
            "RUNNING": tenant["running"],
            "WAITING": tenant["waiting"],
            "DONE": count(tenant["finished"]),
            "429": count(tenant["refused"]),
            "IN": count(tenant["prompt_tokens"]),
            "OUT": count(tenant["completion_tokens"]),
            "FIRST": duration(tenant["mean_first_token_s"]),
        }


def _processes(snapshot: Json) -> Iterator[Row]:
    launcher = snapshot["launcher"] | {"name": "launcher", "state": "up"}
    spares = [spare | {"name": "spare"} for spare in snapshot["spares"]]
    processes = [launcher, *_children(snapshot), *spares]
    for host in snapshot["hosts"]:
        yield from _heading(host, snapshot)
        for process in (each for each in processes if each["node"] == host["name"]):
            silent_s = process.get("silent_s")
            yield {
                "PROCESS": process["name"].partition("@")[0],  # The heading names the host.
                "STATE": _state(process["state"]),
                "DEVICE": process.get("device", "-"),
                "PID": process["pid"] or "-",
                "UP": age(process.get("uptime_s")),
                "CPU": percent(process["cpu_percent"], 100),
                "MEMORY": size(process["memory_bytes"]),
                "SILENT": styled(age(silent_s), "red" if (silent_s or 0) >= _SILENCE_TO_MARK_S else ""),
            }


def _tiers(snapshot: Json) -> Iterator[Row]:
    store_is_down = any(each["store"] and each["store"]["state"] != "up" for each in snapshot["cache_managers"])
    for tier in snapshot["tiers"]:
        yield {
            "TIER": tier["tier"],
            "STATE": _state("down" if tier["tier"] == "store" and store_is_down else "up"),
            "SIZE": size(tier["bytes"]),
            "LEASED": percent(tier["used"]),
            "FILL": percent(tier["fill"]),
            "HIT RATE": percent(tier["hit_rate"]),
            "TOKENS HIT": count(tier["hit_tokens"]),
            "READ": size(tier["read_bytes"]),
            "WRITTEN": size(tier["written_bytes"]),
        }


def _cards(snapshot: Json) -> Iterator[Row]:
    for host in (each for each in snapshot["hosts"] if each["cards"]):
        yield from _heading(host, snapshot)
        for card in host["cards"]:
            yield {
                "CARD": card["device"],
                "MODEL": card["name"][:44],
                "USED": size(card["used_bytes"]),
                "MEMORY": size(card["total_bytes"]),
                "LOAD": percent(card["load_percent"], 100),
            }


def _heading(host: Json, snapshot: Json) -> Iterator[Row]:
    if len(snapshot["hosts"]) > 1:
        yield styled(f"on {host['name'][:64]}:", "cyan")


def _state(state: str) -> Styled:
    return styled(state, _STATE_STYLES.get(state, "yellow"))
