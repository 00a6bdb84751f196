"""`paddock update`."""

import os
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.cli.commands.common import DEFAULT_URL, READ_TIMEOUT_S, Url, call_cluster, leave
from launcher.cli.commands.settings import ConfigFile, with_settings_as_flags
from launcher.client.calls import ClusterError
from launcher.log.console import printable
from launcher.settings.config import flag
from launcher.settings.config_file import read_config_file
from launcher.settings.speculation import read_speculative_config
from launcher.settings.updates import LIVE_SETTINGS

_LOOK_S = 0.2
_PATIENCE_S = 60.0  # for a cluster that does not answer. The update's own deadlines are kept by the cluster.
_STAGES = {
    "checking": "Checking {model}, and downloading it if need be",
    "fetching": "Waiting for every host to have it",
    "rolling": "Replacing replicas: {replaced} of {replicas} serve the new model",
    "rolling_back": "The update has failed, so the old model is coming back",
}


@partial(with_settings_as_flags, only=LIVE_SETTINGS)
def update(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="The new model. Default: the current name, looked up again.")
    ] = None,
    config: ConfigFile = None,
    url: Url = DEFAULT_URL,
    **flags: Any,
) -> None:
    """Change a running cluster's weights, model or settings. No request fails.

    A setting that you leave out stays as it is. The value `none` gives a setting its default back.
    """
    settings = read_config_file(config) if config else {}
    settings |= {name: value for name, value in (flags | {"model": model}).items() if value is not None}
    settings = with_absolute_paths(settings)
    try:
        ended = _follow(url, call_cluster(url, "/update", {"settings": settings}, READ_TIMEOUT_S))
    except KeyboardInterrupt:
        leave(1, "The update goes on without this command: `paddock status` shows how far it is.")
    if ended["state"] == "failed":
        leave(1, f"The update failed, and the old model is still serving. {ended['error']}")
    if not ended["replicas"]:  # The cluster found the same model and settings, and began no roll-out.
        print("Nothing has changed.")
        return
    given = ", ".join(flag(name) for name in settings if name != "model" and name in LIVE_SETTINGS)
    with_flags = f", with {given} as given" if given else ""
    print(f"Updated to {printable(ended['model'])}{with_flags}.")


def with_absolute_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """The cluster has another working folder."""
    settings = settings | {name: _absolute(settings[name]) for name in settings.keys() & {"model", "chat_template"}}
    with suppress(ValueError):  # The cluster judges the value, and knows `none`.
        drafts = read_speculative_config(settings.get("speculative_config"))
        if drafts and drafts.model:
            settings["speculative_config"] = str(drafts.model_copy(update={"model": _absolute(drafts.model)}))
    return settings


def _absolute(name: str) -> str:
    return str(Path(name).absolute()) if os.path.exists(name) else name


def _follow(url: str, status: dict[str, Any]) -> dict[str, Any]:
    """Prints each step. It outlasts the death of the front end that it asks."""
    number, shown, heard_at = status["id"], "", time.monotonic()
    while status["state"] in _STAGES:
        if (line := printable(_STAGES[status["state"]].format(**status))) != shown:
            print(shown := line, file=sys.stderr, flush=True)
        time.sleep(_LOOK_S)
        try:
            latest, heard_at = call_cluster(url, "", None, READ_TIMEOUT_S)["update"], time.monotonic()
        except ClusterError:
            if time.monotonic() > heard_at + _PATIENCE_S:
                raise
            continue
        if not latest or latest["id"] != number:
            leave(1, "The cluster no longer knows of this update: `paddock status` shows what it serves.")
        status = latest
    return status
