"""The step loop: receive, schedule, run, report."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np
import zmq

from ipc.channel import Line
from ipc.child import IDLE_POLL_MS, Child
from ipc.group import SharedGroup
from ipc.leases import Ack, Place, Progress, Report, Survey
from ipc.messages import Attach
from worker.batch import pack, unpack
from worker.choosing import RuledOut, prepare_draws, read_tokens
from worker.draws import FAILED, Drawn, Draws
from worker.grammar import Grammars
from worker.matcher import GrammarError
from worker.runner import Encoder, Runner
from worker.scheduler import Scheduler
from worker.sequence import Chunk, HeldPicture, Sequence
from worker.speculation import Speculation
from worker.stepping import Finish, Stepper
from worker.window import Window

log = logging.getLogger(__name__)
_GRAMMAR_POLL_MS = 1
_NO_PLAN = np.empty(0, np.int32)  # From rank 0, it tells the other ranks to finish their oldest step.


@dataclass
class _LaunchedStep:
    """A step that has been launched, and has yet to be finished and reported."""

    chunks: list[Chunk]
    draws: Draws | None
    finish: Finish
    rows: int
    began: float
    held_back: list[Progress] = field(default_factory=list)  # leases that were let go while it writes to them


class Leader:
    """The loop of rank 0, which plans every step and alone talks to the controller."""

    def __init__(
        self,
        child: Child,
        manager: Line,
        scheduler: Scheduler,
        grammars: Grammars,
        runner: Runner,
        stepper: Stepper,
        speculation: Speculation | None,
        group: SharedGroup,
        vocab_size: int,
        window: Window,
    ) -> None:
        self._launcher, self._pulse, self._manager = child.launcher, child.pulse, manager
        self._scheduler, self._grammars, self._speculation = scheduler, grammars, speculation
        self._runner, self._stepper, self._group, self._vocab_size = runner, stepper, group, vocab_size
        self._window = window
        self._running: _LaunchedStep | None = None

    def run(self) -> NoReturn:
        poller = zmq.Poller()
        poller.register(self._launcher.socket, zmq.POLLIN)
        poller.register(self._manager.socket, zmq.POLLIN)
        while True:
            self._pulse.note_work()
            self._receive()
            if grow := self._scheduler.ask_for_blocks():
                self._manager.send(grow)
            for want in self._scheduler.ask_for_pixels():
                self._launcher.send(want)
            if encoding := self._scheduler.next_to_encode():  # one at most, so that the open streams go on
                self._finish_running()
                self._encode(*encoding)
            if not (self._step() or encoding):
                poller.poll(_GRAMMAR_POLL_MS if self._grammars.building else IDLE_POLL_MS)

    def _receive(self) -> None:
        released: list[Progress] = []
        for message in (*self._launcher.receive(), *self._manager.receive()):
            if isinstance(message, Ack):
                self._window.acknowledge()
            elif isinstance(message, Survey):
                self._finish_running()
                self._launcher.send(self._window.begin_epoch(message.epoch, released + self._scheduler.let_go_of_all()))
                released = []
            elif not isinstance(message, Attach):  # A new controller may repeat that.
                released += self._scheduler.handle(message)
            if isinstance(message, Place) and message.sampling.grammar:
                self._grammars.begin(message)
        released += [self._scheduler.let_go(*failure) for failure in self._grammars.deliver(self._scheduler.sequences)]
        if released := self._without_held_back(released):
            self._report(Report(released))

    def _report(self, report: Report) -> None:
        self._launcher.send(self._window.stamp(report))

    def _encode(self, sequence: Sequence, held: HeldPicture) -> None:
        picture = held.picture
        if not isinstance(self._runner, Encoder):
            self._report(Report([self._scheduler.let_go(sequence, "its runner cannot encode images")]))
            return
        assert held.pixels is not None
        self._note_suspect(sequence)
        embeddings = self._runner.encode(np.frombuffer(held.pixels, np.uint8).reshape(picture.height, picture.width, 3))
        if len(embeddings) != picture.end - picture.start:
            raise ValueError(f"encode gave {len(embeddings)} rows for {picture.end - picture.start} tokens")
        self._scheduler.encoded(held, np.asarray(embeddings, np.float32))
        self._pulse.suspect = 0

    def _step(self) -> bool:
        """Launch the next step, if it can be planned yet, and finish the one before. Returns whether there was one."""
        earlier = self._running
        chunks = self._scheduler.plan(earlier.chunks if earlier else []) if self._window.is_open else []
        self._finish_running(later=self._launch(chunks) if chunks else None)
        if self._speculation or not self._stepper.overlaps:  # A draft follows from the real tokens.
            self._finish_running()
        return bool(chunks or earlier)

    def _launch(self, chunks: list[Chunk]) -> _LaunchedStep:
        self._note_suspect(chunks[0].sequence)
        if self._speculation:
            self._speculation.add_drafts(chunks)
        began, draws = time.perf_counter(), prepare_draws(chunks)
        batch = unpack(self._group.broadcast(pack(chunks)))
        return _LaunchedStep(chunks, draws, self._stepper.launch(batch, draws), len(batch.tokens), began)

    def _finish_running(self, later: _LaunchedStep | None = None) -> None:
        """Finish and report the running step, if there is one. `later`, launched behind it, takes its place."""
        step, self._running = self._running, later
        if not step:
            return
        self._group.broadcast(_NO_PLAN)
        drawn = step.finish()
        self._group.barrier()  # Only now has every rank written the step's KV.
        now = time.perf_counter()
        if later:
            later.began = now  # It has waited for this one.
        if self._speculation:
            self._speculation.times.learn(step.rows, now - step.began)
        self._report(self._conclude(step, drawn, now - step.began))
        self._pulse.suspect = 0

    def _note_suspect(self, sequence: Sequence) -> None:
        """Tell the launcher which suspect runs alone now, so that a crash can be blamed on it."""
        self._pulse.suspect = sequence.placed.lease if sequence.suspect else 0

    def _conclude(self, step: _LaunchedStep, drawn: Drawn | None, step_s: float) -> Report:
        """Give a finished step's tokens to the scheduler, and make its report."""
        ids = drawn.ids.tolist() if drawn else []
        progress, plain, row, drafted, kept = [], list[int](), 0, 0, 0
        for chunk in step.chunks:
            sequence, first = chunk.sequence, row
            row += chunk.logit_rows
            if sequence.is_gone:
                continue
            if row == first + 1 and ids[first] != FAILED and self._scheduler.take_plain(chunk, ids[first]):
                plain += (sequence.placed.lease, chunk.end, ids[first])
                continue
            own = self._conclude_chunk(chunk, step.draws, drawn, range(first, row))
            progress += own
            drafted, kept = drafted + len(chunk.drafts), kept + len(own) - 1
        return Report([*step.held_back, *self._without_held_back(progress)], step_s, plain, drafted, kept)

    def _conclude_chunk(self, chunk: Chunk, draws: Draws | None, drawn: Drawn | None, rows: range) -> list[Progress]:
        sequence = chunk.sequence
        tokens = read_tokens(draws, drawn, rows, self._vocab_size) if draws and drawn else []
        if isinstance(chunk.error, RuledOut):
            return [replace(self._scheduler.let_go(sequence, str(chunk.error)), bad_request=True)]
        if chunk.error:
            return [self._fail(sequence, str(chunk.error))]
        # A row of the draft may fail without harm. If the answer reaches that position, a later step fails there.
        if len(tokens) < chunk.logit_rows - len(chunk.drafts):
            return [self._fail(sequence, "the model's logits are not finite", bad_logits=True)]
        scores, kept = tokens[: chunk.scored], chunk.keep(tokens[chunk.scored :])
        try:
            for token in kept:
                if sequence.matcher and token.id not in sequence.placed.end_tokens:
                    sequence.matcher.consume(token.id)
        except GrammarError as error:
            return [self._fail(sequence, str(error))]
        return self._scheduler.complete(chunk, kept, scores)

    def _fail(self, sequence: Sequence, cause: str, *, bad_logits: bool = False) -> Progress:
        log.warning("sampling failed, and its request with it: %s", cause)
        return self._scheduler.let_go(sequence, f"sampling failed: {cause}", bad_logits=bad_logits)

    def _without_held_back(self, progress: list[Progress]) -> list[Progress]:
        """Hold back the news that a lease was let go, if the running step still writes to it.

        Its blocks may be reused as soon as the controller hears, so the news goes out with that step's report.
        """
        if not (self._running and progress):
            return progress
        written = {chunk.sequence.placed.lease for chunk in self._running.chunks}
        self._running.held_back += [each for each in progress if each.let_go and each.lease in written]
        return [each for each in progress if not (each.let_go and each.lease in written)]


def follow(stepper: Stepper, group: SharedGroup) -> NoReturn:
    """The loop of every other rank: launch each step that rank 0 sends, and finish it when rank 0 says so."""
    running: deque[Finish] = deque()
    while True:
        plan = group.broadcast(_NO_PLAN)  # Only rank 0's argument counts.
        if len(plan):
            running.append(stepper.launch(unpack(plan), None))
        else:
            running.popleft()()
            group.barrier()
