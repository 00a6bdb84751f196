"""What the commands share."""

import logging
import math
import os
import sys
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import typer

from ipc.errors import Refused
from launcher.client.calls import call
from launcher.log.console import printable
from launcher.log.output import drain

Url = Annotated[str, typer.Option(help="The cluster's address.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DEFAULT_URL = "http://127.0.0.1:8000"
READ_TIMEOUT_S = 10.0


def call_cluster(url: str, path: str, body: dict[str, Any] | None, timeout_s: float) -> dict[str, Any]:
    key = os.environ.get("PADDOCK_ADMIN_KEY") or os.environ.get("PADDOCK_API_KEY")
    return call(url, f"/v1/cluster{path}", body, key=key, timeout_s=timeout_s)


def check_positive(**numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not 0 < number < math.inf:
            raise Refused(f"--{name.replace('_', '-')} cannot be {number:g}: it must be a number above 0.")


def leave(status: int, error: str | None = None) -> NoReturn:
    logging.shutdown()
    if error:
        print(f"paddock: {printable(error)}", file=sys.stderr)
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    drain()
    os._exit(status)  # A download's threads must not keep a stopped launcher alive.
