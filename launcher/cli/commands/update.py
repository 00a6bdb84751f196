"""`paddock update`, `paddock drain` and `paddock undrain`."""

import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.cli.commands.common import DEFAULT_URL, READ_TIMEOUT_S, Url, call_cluster, leave
from launcher.cli.commands.control import CHANGE_TIMEOUT_S, print_snapshot
from launcher.cli.commands.settings import ConfigFile, with_settings_as_flags
from launcher.client.calls import ClusterError
from launcher.log.console import printable
from launcher.settings.config import flag
from launcher.settings.config_file import read_config_file
from launcher.settings.updates import LIVE_SETTINGS

_LOOK_S = 0.2
_PATIENCE_S = 60.0  # for a cluster that does not answer. The update's own deadlines are kept by the cluster.
_STAGES = {
    "checking": "Checking {model}, and downloading it if need be",
    "fetching": "Waiting for every host to have it",
    "rolling": "Replacing replicas: {replaced} of {replicas} serve the new model",
    "rolling_back": "The update has failed, so the old model is coming back",
}
Name = Annotated[str, typer.Argument(help="A device such as gpu:0 or gpu:0@HOST, a host, or a replica.")]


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
    for name in ("model", "chat_template"):  # The cluster has another working folder.
        if name in settings and os.path.exists(settings[name]):
            settings[name] = str(Path(settings[name]).absolute())
    try:
        ended = _follow(url, call_cluster(url, "/update", {"settings": settings}, READ_TIMEOUT_S))
    except KeyboardInterrupt:
        leave(1, "The update goes on without this command: `paddock status` shows how far it is.")
    if ended["state"] == "failed":
        leave(1, f"The update failed, and the old model is still serving. {ended['error']}")
    given = ", ".join(flag(name) for name in settings if name != "model" and name in LIVE_SETTINGS)
    with_flags = f", with {given} as given" if given else ""
    print(f"Updated to {printable(ended['model'])}{with_flags}." if ended["replicas"] else "Nothing has changed.")


def drain(name: Name, url: Url = DEFAULT_URL) -> None:
    """Take devices out of use. Their requests and replicas move to other devices."""
    print_snapshot(call_cluster(url, "/drain", {"name": name}, CHANGE_TIMEOUT_S))


def undrain(name: Name, url: Url = DEFAULT_URL) -> None:
    """Let a cluster use drained devices again."""
    print_snapshot(call_cluster(url, "/undrain", {"name": name}, CHANGE_TIMEOUT_S))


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
