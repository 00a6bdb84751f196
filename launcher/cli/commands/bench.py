"""`paddock bench`."""

import json
import os
from dataclasses import replace
from typing import Annotated, Any

import typer

from ipc.errors import Refused
from launcher.cli.bench.workloads import WORKLOADS, Workload
from launcher.cli.commands.common import DEFAULT_URL, JsonFlag, check_positive, leave
from launcher.log.console import printable

_MOST_OPEN = 10_000
_MOST = 10_000_000


def _count(description: str, least: int = 1, most: int = _MOST) -> Any:
    return typer.Option(help=f"{description} Default: from --workload.", min=least, max=most, metavar="N")


def bench(
    url: Annotated[str, typer.Option(help="The server's address.")] = DEFAULT_URL,
    model: Annotated[
        str | None, typer.Option(help="The model to ask. Default: the first that the server lists.")
    ] = None,
    workload: Annotated[
        str, typer.Option(help=f"A set of defaults for the counts below: {', '.join(WORKLOADS)}.")
    ] = "batch",
    concurrency: Annotated[int | None, _count("The most requests to keep open at once.", most=_MOST_OPEN)] = None,
    rate: Annotated[
        float | None, typer.Option(help="Send this many requests a second, without waiting for answers.")
    ] = None,
    requests: Annotated[int | None, _count("The number of requests to send.")] = None,
    prompt_tokens: Annotated[int | None, _count("The number of tokens that are unique to each prompt.")] = None,
    shared_tokens: Annotated[
        int | None, _count("The number of tokens in a prefix that all prompts share.", least=0)
    ] = None,
    output_tokens: Annotated[int | None, _count("The number of tokens in each answer.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions, not /v1/completions.")] = False,
    body: Annotated[str, typer.Option(help="More fields for each request, as JSON. A null removes a field.")] = "{}",
    seed: Annotated[
        int | None, typer.Option(help="A seed that repeats a run's prompts. Default: new prompts in each run.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="The seconds that a request may take.")] = 600,
    as_json: JsonFlag = False,
) -> None:
    """Measure a cluster, or any OpenAI-compatible server. PADDOCK_API_KEY holds its key, if it needs one."""
    import asyncio

    from launcher.cli.bench.report import format_summary
    from launcher.cli.bench.session import measure
    from launcher.cli.endpoint import Endpoint

    check_positive(rate=rate, timeout=timeout)
    load = _change_workload(
        workload,
        concurrency=concurrency or (_MOST_OPEN if rate else None),
        rate=rate,
        requests=requests,
        prompt_tokens=prompt_tokens,
        shared_tokens=shared_tokens,
        output_tokens=output_tokens,
    )
    fields = _read_fields(body) | ({"model": model} if model else {})
    endpoint = Endpoint(url, os.environ.get("PADDOCK_API_KEY", "").strip(), timeout)
    summary = asyncio.run(measure(endpoint, load, fields, chat, seed))
    print(json.dumps(summary, indent=2) if as_json else printable(format_summary(summary)))
    leave(1 if summary["failed"] else 0)


def _change_workload(name: str, **changes: Any) -> Workload:
    if name.lower() not in WORKLOADS:
        raise Refused(f"There is no workload {name!r}: choose from {', '.join(WORKLOADS)}.")
    return replace(WORKLOADS[name.lower()], **{key: value for key, value in changes.items() if value is not None})


def _read_fields(text: str) -> dict[str, Any]:
    try:
        if isinstance(fields := json.loads(text), dict):
            return fields
    except (ValueError, RecursionError) as error:
        raise Refused(f"--body is not JSON: {error}.") from None
    raise Refused('--body must be a JSON object, such as {"temperature": 0.8}.')
