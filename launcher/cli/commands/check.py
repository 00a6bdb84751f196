"""`paddock check`."""

import json
import logging
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from ipc.errors import Refused
from launcher.cli.commands.common import JsonFlag, leave
from launcher.settings.config import make_config


def _option(description: str) -> Any:
    return typer.Option(help=description, metavar="VALUE")


def check(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="Also serve this model, kill a worker, and time the pause.")
    ] = None,
    device: Annotated[str | None, _option("The kind of device: gpu, xpu or cpu. Default: auto.")] = None,
    device_ids: Annotated[str | None, _option("The devices to test, such as 0,1. Default: all.")] = None,
    tensor_parallel_size: Annotated[str | None, _option("The number of workers that divide MODEL. Default: 1.")] = None,
    max_model_len: Annotated[
        str | None, _option("The most tokens in a request to MODEL. Default: as for serve.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Test this machine, and print a table for a bug report. The exit status is 1 if a check fails."""
    from launcher.cli.check.findings import format_findings
    from launcher.cli.check.survey import survey

    given = {
        "device": device,
        "device_ids": device_ids,
        "tensor_parallel_size": tensor_parallel_size,
        "max_model_len": max_model_len,
    }
    settings = {name: value for name, value in given.items() if value is not None}
    config = make_config(settings | {"model": "none" if model is None else model})
    if config.device_ids == []:
        raise Refused("--device-ids none leaves nothing to check: name some devices, or drop it.")
    logging.disable(logging.WARNING)  # The table holds what discovery would warn of.
    if sys.stderr.isatty():
        print(f"Checking, for under a minute{', and then serving the model' if model else ''}.", file=sys.stderr)
    findings = list(survey(config, None if model is None else settings))
    is_sound = all(each.result != "failed" for each in findings)
    report = {"ok": is_sound, "checks": list(map(asdict, findings))}
    print(json.dumps(report, indent=2) if as_json else format_findings(findings))
    leave(0 if is_sound else 1)
