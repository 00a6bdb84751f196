"""The commands that follow a running cluster."""

import json
import signal
import time
from typing import Annotated
from urllib.parse import urlencode

import typer

from launcher.cli.commands.common import DEFAULT_URL, READ_TIMEOUT_S, JsonFlag, Url, call_cluster, leave
from launcher.log.console import format_line
from launcher.log.logbook import MAX_LINES_PER_READ

_FOLLOW_INTERVAL_S = 0.25


def top(url: Url = DEFAULT_URL) -> None:
    """Watch a cluster's load, processes and events, live. Press q to leave."""
    from launcher.cli.top import watch

    watch(lambda path: call_cluster(url, path, None, READ_TIMEOUT_S))


def logs(
    name: Annotated[
        str | None,
        typer.Argument(help="Print only this process or replica, such as mixed-0 or launcher. Default: all."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing lines as they come.")] = False,
    request: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Print only the request with this X-Request-Id or reply id."),
    ] = None,
    requests: Annotated[bool, typer.Option(help="Include the lines about single requests.")] = True,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, max=MAX_LINES_PER_READ, help="How many of the newest lines to print.")
    ] = 1000,
    url: Url = DEFAULT_URL,
    as_json: JsonFlag = False,
) -> None:
    """Print a cluster's log. It includes the output of processes that have died."""
    for number in (signal.SIGPIPE, signal.SIGINT):  # It ends as quietly as `tail` does.
        signal.signal(number, signal.SIG_DFL)
    query = {"name": name or "", "request": request or "", "requests": requests, "limit": lines}
    while True:
        encoded = urlencode(query, errors="surrogateescape")  # The locale may not have decoded a name.
        reply = call_cluster(url, f"/logs?{encoded}", None, READ_TIMEOUT_S)
        for line in reply["lines"]:
            print(json.dumps(line) if as_json else format_line(line), flush=True)
        if not follow:
            break
        query |= {"after": reply["cursor"], "limit": MAX_LINES_PER_READ}
        time.sleep(_FOLLOW_INTERVAL_S)
    if request and lines and not reply["lines"]:
        leave(1, f"The log has no line of request {request}: check the id, or search the file in --log-dir.")
