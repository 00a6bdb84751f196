"""Sends a workload's requests."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

import anyio

from launcher.cli.bench.stream import Stream
from launcher.cli.bench.workloads import Workload
from launcher.cli.endpoint import Endpoint


async def run_load(
    endpoint: Endpoint,
    workload: Workload,
    fields: dict[str, Any],
    *,
    chat: bool = False,
    seed: int | None = None,
    on_end: Callable[[Stream], None] = lambda _: None,
) -> list[Stream]:
    """`fields` go into each request, and must name the model. With no seed, no cache has seen the prompts."""
    rng, slots, streams = random.Random(seed), asyncio.Semaphore(workload.concurrency), []

    async def send(body: dict[str, Any], due: float) -> None:
        stream = Stream()
        await stream.run(endpoint, body | fields)
        if workload.rate:
            stream.sent = min(stream.sent, due)  # Or a server that falls behind would hide its queue in ours.
        slots.release()
        streams.append(stream)
        on_end(stream)

    due = time.perf_counter()
    async with anyio.create_task_group() as group:
        for body in workload.bodies(rng, chat):
            await asyncio.sleep(due - time.perf_counter())
            await slots.acquire()
            group.start_soon(send, body, due)
            due += rng.expovariate(workload.rate) if workload.rate else 0
    return streams
