"""The step loop: receive, schedule, run, report."""

import logging
import time
from typing import NoReturn

import numpy as np
import zmq
from numpy.typing import NDArray

from ipc.channel import Line
from ipc.child import IDLE_POLL_MS, Child
from ipc.group import SharedGroup
from ipc.leases import Place, Progress, Report
from ipc.sampling import Token
from worker.batch import pack, unpack
from worker.grammar import Grammars
from worker.matcher import GrammarError
from worker.runner import Encoder, Runner
from worker.sampler import Logits, sample, score
from worker.scheduler import Scheduler
from worker.sequence import Chunk, HeldPicture, Sequence

log = logging.getLogger(__name__)
_GRAMMAR_POLL_MS = 1


class Leader:
    """Rank 0."""

    def __init__(
        self,
        child: Child,
        manager: Line,
        scheduler: Scheduler,
        grammars: Grammars,
        runner: Runner,
        group: SharedGroup,
        vocab_size: int,
    ) -> None:
        self._launcher, self._pulse, self._manager = child.launcher, child.pulse, manager
        self._scheduler, self._grammars, self._runner, self._group = scheduler, grammars, runner, group
        self._vocab_size = vocab_size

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
                self._encode(*encoding)
            if chunks := self._scheduler.plan():
                self._step(chunks)
            elif not encoding:
                poller.poll(_GRAMMAR_POLL_MS if self._grammars.building else IDLE_POLL_MS)

    def _receive(self) -> None:
        released = []
        for message in (*self._launcher.receive(), *self._manager.receive()):
            released += self._scheduler.handle(message)
            if isinstance(message, Place) and message.sampling.grammar:
                self._grammars.begin(message)
        released += [self._scheduler.let_go(*failure) for failure in self._grammars.deliver(self._scheduler.sequences)]
        if released:
            self._launcher.send(Report(released))

    def _encode(self, sequence: Sequence, held: HeldPicture) -> None:
        picture = held.picture
        if not isinstance(self._runner, Encoder):
            self._launcher.send(Report([self._scheduler.let_go(sequence, "its runner cannot encode images")]))
            return
        assert held.pixels is not None
        self._note_suspect(sequence)
        embeddings = self._runner.encode(np.frombuffer(held.pixels, np.uint8).reshape(picture.height, picture.width, 3))
        if len(embeddings) != picture.end - picture.start:
            raise ValueError(f"encode gave {len(embeddings)} rows for {picture.end - picture.start} tokens")
        self._scheduler.encoded(held, np.asarray(embeddings, np.float32))
        self._pulse.suspect = 0

    def _step(self, chunks: list[Chunk]) -> None:
        began = time.perf_counter()
        self._note_suspect(chunks[0].sequence)
        batch = unpack(self._group.broadcast(pack(chunks)))
        logits = self._runner.forward(batch)
        if rows := len(batch.logit_rows):  # With none, the result is not read.
            _check_shape(logits, rows, self._vocab_size)
        self._group.barrier()  # Only now has every rank written the step's KV.
        progress, row = [], 0
        for chunk in chunks:
            first, row = row, row + chunk.logit_rows
            progress.append(self._conclude(chunk, logits[first:row]))
        self._launcher.send(Report(progress, time.perf_counter() - began))
        self._pulse.suspect = 0

    def _note_suspect(self, sequence: Sequence) -> None:
        self._pulse.suspect = sequence.placed.lease if sequence.suspect else 0

    def _conclude(self, chunk: Chunk, logits: NDArray[np.float32]) -> Progress:
        sequence = chunk.sequence
        try:
            scores = _score_prompt(chunk, logits) if sequence.is_scoring else []
            token = _next_token(sequence, logits[-1]) if chunk.samples else None
        except Exception as error:  # It concerns this request alone.
            log.warning("sampling failed, and its request with it: %r", error)
            bad_logits = not isinstance(error, GrammarError)
            return self._scheduler.let_go(sequence, f"sampling failed: {error}", bad_logits=bad_logits)
        return self._scheduler.complete(chunk, token, scores)


def follow(runner: Runner, group: SharedGroup) -> NoReturn:
    """The other ranks."""
    while True:
        runner.forward(unpack(group.broadcast(np.empty(0, np.int32))))
        group.barrier()


def _check_shape(logits: NDArray[np.float32], rows: int, vocab_size: int) -> None:
    if (shape := list(np.shape(logits))) != [rows, vocab_size]:
        raise ValueError(
            f"the runner's forward gave logits of shape {shape}, but must give {[rows, vocab_size]}: "
            "a row for each of batch.logit_rows, as wide as vocab_size in config.json"
        )


def _score_prompt(chunk: Chunk, logits: NDArray[np.float32]) -> list[Token]:
    sequence = chunk.sequence
    predicted = sequence.tokens[sequence.computed + 1 : chunk.end + 1]
    return [score(logits[row], token, sequence.placed.sampling.logprobs or 0) for row, token in enumerate(predicted)]


def _next_token(sequence: Sequence, logits: Logits) -> Token:
    placed, matcher = sequence.placed, sequence.matcher
    allowed = matcher.allowed(placed.end_tokens) if matcher else None
    token = sample(logits, placed.sampling, sequence.tokens, placed.prompt_len, allowed)
    if matcher and token.id not in placed.end_tokens:
        matcher.consume(token.id)
    return token
