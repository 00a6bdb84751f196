"""The probe that serves a model, kills a worker in the middle of an answer, and times the pause."""

import asyncio
import os
import secrets
import signal
import time
from collections.abc import Callable
from typing import Any

from launcher.cli.bench.stream import Stream
from launcher.cli.endpoint import Endpoint
from launcher.client.cluster import Cluster

_PROMPT = "The harbour at dawn"
_LENGTHS = (48, 192, 768)  # A fast model can finish a short answer before the signal lands.
_SETTLE_S = 120.0


def serve_and_kill(model: str, settings: dict[str, Any]) -> str:
    key, began = secrets.token_hex(16), time.monotonic()
    with Cluster(model, served_model_name="check", api_key=key, **settings) as cluster:
        started_s = time.monotonic() - began
        pause_s, broken, whole = asyncio.run(_compare(cluster, Endpoint(cluster.url, key)))
        is_same = broken.tokens == whole.tokens
        if not is_same and settings["device"] == "cpu":
            raise ArithmeticError("the resumed answer differs from an undisturbed one")
    sameness = "were those of an undisturbed answer" if is_same else "came, but differ from an undisturbed answer's"
    pause = f"a worker's death paused the stream for {pause_s:.2f} s"
    return f"ready in {started_s:.1f} s; {pause}; all {len(whole.tokens)} tokens {sameness}"


async def _compare(cluster: Cluster, endpoint: Endpoint) -> tuple[float, Stream, Stream]:
    for length in _LENGTHS:
        await _until(lambda: _has_spares(cluster.status()), 0.05, "no spare worker became ready")
        victim, broken, whole = cluster.status()["workers"][-1], Stream(), Stream()
        answering = asyncio.create_task(_answer(broken, endpoint, length))
        await _until(lambda: bool(broken.arrivals or broken.ended), 0.001, "no token came")  # noqa: B023
        os.kill(victim["pid"], signal.SIGKILL)
        await answering
        successor = cluster.status()["workers"][-1]
        if successor["pid"] != victim["pid"] and successor["state"] == "ready":
            await _answer(whole, endpoint, length)
            return max(broken.gaps_s), broken, whole
    raise TimeoutError("each answer had ended before its worker was killed")


def _has_spares(status: dict[str, Any]) -> bool:
    ready = sum(1 for spare in status["spares"] if spare["state"] == "ready")
    return bool(status["state"] == "ready" and ready >= len(status["workers"]))


async def _answer(stream: Stream, endpoint: Endpoint, length: int) -> None:
    await stream.run(endpoint, {"model": "check", "prompt": _PROMPT, "max_tokens": length, "return_token_ids": True})
    if stream.error or len(stream.tokens) != length:
        raise RuntimeError(f"a request got {len(stream.tokens)} of {length} tokens: {stream.error}")


async def _until(condition: Callable[[], bool], interval_s: float, failure: str) -> None:
    deadline = time.monotonic() + _SETTLE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{failure} within {_SETTLE_S:g} s")
        await asyncio.sleep(interval_s)
