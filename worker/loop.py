"""The step loop: receive, schedule, run, report."""

import logging
from typing import NoReturn

import numpy as np
import zmq

from ipc.channel import Line
from ipc.child import IDLE_POLL_MS, Child
from ipc.group import SharedGroup
from ipc.leases import Progress, Report
from worker.batch import pack, unpack
from worker.runner import Runner
from worker.sampler import Logits, sample
from worker.scheduler import Chunk, Scheduler

log = logging.getLogger(__name__)


def lead(child: Child, manager: Line, scheduler: Scheduler, runner: Runner, group: SharedGroup) -> NoReturn:
    """Rank 0."""
    launcher, pulse = child.launcher, child.pulse
    poller = zmq.Poller()
    poller.register(launcher.socket, zmq.POLLIN)
    poller.register(manager.socket, zmq.POLLIN)
    while True:
        pulse.note_work()
        messages = [*launcher.receive(), *manager.receive()]
        if released := [progress for message in messages for progress in scheduler.handle(message)]:
            launcher.send(Report(released))
        if grow := scheduler.ask_for_blocks():
            manager.send(grow)
        chunks = scheduler.plan()
        if not chunks:
            poller.poll(IDLE_POLL_MS)
            continue
        first = chunks[0].sequence
        pulse.suspect = first.placed.lease if first.suspect else 0
        rows = iter(runner.forward(unpack(group.broadcast(pack(chunks)))))
        group.barrier()  # Only now has every rank written the step's KV.
        launcher.send(Report([_conclude(scheduler, chunk, next(rows) if chunk.samples else None) for chunk in chunks]))
        pulse.suspect = 0


def follow(runner: Runner, group: SharedGroup) -> NoReturn:
    """The other ranks."""
    while True:
        runner.forward(unpack(group.broadcast(np.empty(0, np.int32))))
        group.barrier()


def _conclude(scheduler: Scheduler, chunk: Chunk, logits: Logits | None) -> Progress:
    if logits is None:
        return scheduler.complete(chunk, None)
    sequence = chunk.sequence
    try:
        token = sample(logits, sequence.placed.sampling, sequence.tokens, sequence.placed.prompt_len)
    except Exception as error:  # It concerns this request alone.
        log.warning("sampling failed, and its request with it: %r", error)
        return scheduler.fail(chunk, f"sampling failed: {error}")
    return scheduler.complete(chunk, token)
