"""The commands that look at a running cluster, or change it."""

import json
import sys
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from launcher.cli.commands.common import DEFAULT_URL, READ_TIMEOUT_S, JsonFlag, Url, call_cluster, leave
from launcher.client.calls import ClusterError
from launcher.log.console import printable

CHANGE_TIMEOUT_S = 3600.0  # a last resort: the cluster has shorter deadlines of its own for each change
Name = Annotated[str, typer.Argument(help="A device such as gpu:0 or gpu:0@HOST, a host, or a replica.")]


def status(url: Url = DEFAULT_URL, as_json: JsonFlag = False) -> None:
    """Show a cluster's processes, load, cache and latest events. The exit status is 0 only if it is ready."""
    snapshot = call_cluster(url, "", None, READ_TIMEOUT_S)
    print_snapshot(snapshot, as_json)
    leave(0 if snapshot["state"] == "ready" else 1)


def stop(url: Url = DEFAULT_URL) -> None:
    """Let open requests finish, then stop a cluster."""
    call_cluster(url, "/stop", {}, READ_TIMEOUT_S)
    deadline = time.monotonic() + CHANGE_TIMEOUT_S
    while _is_draining(url):
        if time.monotonic() > deadline:
            leave(1, f"The cluster at {url} is still draining.")
        time.sleep(0.05)
    print("Stopped.")


def _is_draining(url: str) -> bool:
    for _ in range(2):  # One call may fail only because the front end that took it has died.
        with suppress(ClusterError):
            return bool(call_cluster(url, "", None, READ_TIMEOUT_S)["state"] == "draining")
    return False


def restart(
    name: Annotated[
        str | None, typer.Argument(help="The replica to restart, such as mixed-0. Default: each in turn.")
    ] = None,
    url: Url = DEFAULT_URL,
) -> None:
    """Replace replicas one at a time, with no failed request. This also brings back a replica that was given up."""
    snapshot = call_cluster(url, "/restart", {"name": name}, CHANGE_TIMEOUT_S)
    print_snapshot(snapshot)
    if warning := snapshot.get("warning"):
        print(f"paddock: {printable(warning)}", file=sys.stderr)


def scale(
    data_parallel_size: Annotated[int | None, typer.Option(help="The new number of mixed replicas.")] = None,
    prefill: Annotated[int | None, typer.Option(help="The new number of prefill replicas.")] = None,
    decode: Annotated[int | None, typer.Option(help="The new number of decode replicas.")] = None,
    url: Url = DEFAULT_URL,
) -> None:
    """Change the number of replicas in a running cluster."""
    body = {"data_parallel_size": data_parallel_size, "prefill": prefill, "decode": decode}
    print_snapshot(call_cluster(url, "/scale", body, CHANGE_TIMEOUT_S))


def drain(name: Name, url: Url = DEFAULT_URL) -> None:
    """Take devices out of use. Their requests and replicas move to other devices."""
    print_snapshot(call_cluster(url, "/drain", {"name": name}, CHANGE_TIMEOUT_S))


def undrain(name: Name, url: Url = DEFAULT_URL) -> None:
    """Let a cluster use drained devices again."""
    print_snapshot(call_cluster(url, "/undrain", {"name": name}, CHANGE_TIMEOUT_S))


def print_snapshot(snapshot: dict[str, Any], as_json: bool = False) -> None:
    if as_json or "events" not in snapshot:  # A launcher from before an upgrade lacks the tables' figures.
        print(json.dumps(snapshot, indent=2))
    else:
        from launcher.cli.tables import print_status

        print_status(snapshot)
