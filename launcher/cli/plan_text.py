"""The plan of `--dry-run` as text. `dry_run.py` makes it, as JSON."""

import json
from typing import Any

from ipc.sizes import readable
from launcher.cli.layout import plain_table
from launcher.cli.memory_report import DEVICE_COLUMNS, HOST_COLUMNS
from launcher.log.console import printable
from launcher.protocol.names import CONTROLLER, LAUNCHER
from launcher.settings.config import flag


def format_plan(plan: dict[str, Any]) -> str:
    processes = [[name, *[""] * 5] for name in (LAUNCHER, CONTROLLER, *plan["front_ends"])]
    processes += [
        [
            each["name"],
            each["role"],
            " ".join(each["devices"]),
            ",".join(map(str, each["cores"])),
            each["threads"] or "",
            " ".join(f"{name}={value}" for name, value in each["environment"].items()),
        ]
        for each in plan["processes"]
    ]
    pools = [[each["tier"], each["place"], each["owner"], " ".join(each["mapped_by"])] for each in plan["pools"]]
    rules = [[flag(each["setting"]), _shown(each["value"]), each["reason"]] for each in plan["rules"]]
    parts = [
        plain_table(["SETTING", "VALUE"], [[name, _shown(value)] for name, value in plan["config"].items()]),
        plain_table(["PROCESS", "ROLE", "DEVICES", "CORES", "THREADS", "ENVIRONMENT"], processes),
        plain_table(["POOL", "PLACE", "OWNER", "MAPPED BY"], pools),
        plain_table(["SET BY A RULE", "VALUE", "REASON"], rules),
        *_memory_tables(plan["memory"]),
        printable("\n".join(plan["notes"])),
        "\n".join(plan["memory"]["verdict"]),
    ]
    return "\n\n".join(filter(None, parts))


def _shown(value: Any) -> Any:
    """A mapping is shown as its flag takes it."""
    is_mapping = isinstance(value, dict)
    return json.dumps({key: each for key, each in value.items() if each is not None}) if is_mapping else value


def _memory_tables(memory: dict[str, Any]) -> list[str]:
    return [
        plain_table(list(columns.values()), [[_cell(key, row[key]) for key in columns] for row in rows])
        for columns, rows in ((DEVICE_COLUMNS, memory["devices"]), (HOST_COLUMNS, [memory["host"]]))
    ]


def _cell(key: str, value: Any) -> Any:
    if key.endswith("_bytes"):
        return readable(value) if value else None
    if key == "fits":
        return {True: "yes", False: "no", None: None}[value]
    return " ".join(value) if key == "workers" else value
