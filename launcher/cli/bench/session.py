"""A run of `paddock bench`: find the model, check that it answers, and load it under a progress bar."""

import json
import random
import resource
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from launcher.cli.bench.endpoint import Endpoint, RequestFailed
from launcher.cli.bench.load import run_load
from launcher.cli.bench.report import summarize
from launcher.cli.bench.stream import Stream
from launcher.cli.bench.workloads import Workload
from launcher.client.calls import ClusterError
from launcher.client.owner import token_for

_FIRST_REPLY_TIMEOUT_S = 10


async def measure(
    endpoint: Endpoint, workload: Workload, fields: dict[str, Any], chat: bool, seed: int | None
) -> dict[str, Any]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each open request is a socket.
    endpoint.key = _owner_token(endpoint) or endpoint.key
    fields = {"model": await _find_model(endpoint, fields.get("model"))} | fields
    await _warm_up(endpoint, workload, fields, chat)
    with _progress_bar(workload.requests) as advance:
        streams = await run_load(endpoint, workload, fields, chat=chat, seed=seed, on_end=advance)
    return {"model": fields["model"], "workload": asdict(workload)} | summarize(streams)


def _owner_token(endpoint: Endpoint) -> str | None:
    try:
        with socket.create_connection((endpoint.host, endpoint.port), _FIRST_REPLY_TIMEOUT_S) as connection:
            return token_for(connection)
    except (OSError, UnicodeError) as error:
        raise _no_answer(endpoint, getattr(error, "strerror", None) or error) from None


def _no_answer(endpoint: Endpoint, cause: object) -> ClusterError:
    return ClusterError(f"No server answers at {endpoint.url} ({cause}): check the URL.")


async def _find_model(endpoint: Endpoint, named: str | None) -> str:
    """The list is asked for even when the model is named: it shows soon whether anything answers."""
    lines: list[bytes] = []
    try:
        await Endpoint(endpoint.url, endpoint.key, _FIRST_REPLY_TIMEOUT_S).request("/v1/models", None, lines.append)
    except RequestFailed as error:
        if error.status is None:
            raise _no_answer(endpoint, error) from None
        if error.status == 401:
            raise ClusterError(f"The server at {endpoint.url} wants a valid key: set PADDOCK_API_KEY.") from None
        if error.status >= 500:
            raise ClusterError(f"The server at {endpoint.url} is not ready ({error}).") from None
    try:
        return named or str(json.loads(b"".join(lines))["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise ClusterError(f"The server at {endpoint.url} lists no model: check the URL, or give --model.") from None


async def _warm_up(endpoint: Endpoint, workload: Workload, fields: dict[str, Any], chat: bool) -> None:
    small, stream = replace(workload, shared_tokens=0, prompt_tokens=8, output_tokens=2), Stream()
    await stream.run(endpoint, next(small.bodies(random.Random(), chat)) | fields)
    if stream.error:
        raise ClusterError(f"A first, small request to {endpoint.url} failed: {stream.error}")


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[Stream], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import console, progress

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn(), "{task.description}")
    with progress.Progress(*columns, console=console.Console(stderr=True), refresh_per_second=2, transient=True) as bar:
        task, failures = bar.add_task("", total=total), 0

        def advance(stream: Stream) -> None:
            nonlocal failures
            failures += bool(stream.error)
            bar.update(task, advance=1, description=f"[red]{failures} failed" if failures else "")

        yield advance
