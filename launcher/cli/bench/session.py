"""A run of `paddock bench`: find the model, check that it answers, and load it under a progress bar."""

import json
import random
from dataclasses import asdict, replace
from typing import Any

from launcher.cli.bench.load import run_load
from launcher.cli.bench.report import summarize
from launcher.cli.bench.stream import Stream
from launcher.cli.bench.workloads import Workload
from launcher.cli.endpoint import Endpoint, RequestFailed
from launcher.cli.progress import progress_bar
from launcher.client.calls import ClusterError

_FIRST_REPLY_TIMEOUT_S = 10


async def measure(
    endpoint: Endpoint, workload: Workload, fields: dict[str, Any], chat: bool, seed: int | None
) -> dict[str, Any]:
    endpoint.prepare()
    fields = {"model": await _find_model(endpoint, fields.get("model"))} | fields
    await _warm_up(endpoint, workload, fields, chat)
    with progress_bar(workload.requests) as advance:
        streams = await run_load(
            endpoint, workload, fields, chat=chat, seed=seed, on_end=lambda each: advance(bool(each.error))
        )
    return {"model": fields["model"], "workload": asdict(workload)} | summarize(streams)


async def _find_model(endpoint: Endpoint, named: str | None) -> str:
    """The list is asked for even when the model is named: it shows soon whether anything answers."""
    lines: list[bytes] = []
    try:
        await Endpoint(endpoint.url, endpoint.key, _FIRST_REPLY_TIMEOUT_S).request("/v1/models", None, lines.append)
    except RequestFailed as error:
        if error.status is None:
            raise endpoint.no_answer(error) from None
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
