"""An order's jobs while they run: the cluster's tokens go in, and pieces of each choice come out."""

import asyncio
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from ipc.sampling import Token
from launcher.api.errors import ApiError
from launcher.api.order import Order
from launcher.api.text import Detokenizer, StopFilter
from launcher.api.vocabulary import Vocabulary
from launcher.monitor.traffic import Meter
from launcher.service import Failure, Output, Service


@dataclass(slots=True)
class Piece:
    """A stretch of one choice: a chunk of a stream, or the whole of an answer that is not streamed."""

    index: int
    is_first: bool
    text: str
    tokens: list[Token]
    offsets: list[int]  # where each token starts in the choice's text
    finish_reason: str | None


class Choice:
    def __init__(self, index: int, vocabulary: Vocabulary, stops: list[str], *, streamed: bool) -> None:
        self._index = index
        self._streamed = streamed
        self._detokenizer = Detokenizer(vocabulary)
        self._stop_filter = StopFilter(stops)
        self._length = 0
        self._texts: list[str] = []
        self._tokens: list[Token] = []
        self._offsets: list[int] = []
        self.num_tokens = 0
        self.cached_tokens = 0
        self.finish_reason: str | None = None

    def add(self, output: Output) -> Piece | None:
        """Take the next token, and return the piece that it completes, if any."""
        self.num_tokens += 1
        self.cached_tokens = output.cached_tokens
        self._tokens.append(output.token)
        self._offsets.append(self._length)

        text = "" if output.finish_reason == "stop" else self._detokenizer.push(output.token.id)
        if output.finish_reason:
            text += self._detokenizer.flush()
        self._length += len(text)
        text = self._stop_filter.push(text)
        self.finish_reason = "stop" if self._stop_filter.stopped else output.finish_reason
        if self.finish_reason:
            text += self._stop_filter.flush()
        self._texts.append(text)

        if not (self.finish_reason or (text and self._streamed)):
            return None
        is_first = len(self._tokens) == self.num_tokens
        piece = Piece(self._index, is_first, "".join(self._texts), self._tokens, self._offsets, self.finish_reason)
        self._texts, self._tokens, self._offsets = [], [], []
        return piece


class Generation:
    """Tokens are judged as they arrive, not as they are sent, so a slow reader holds no job past its stop string."""

    def __init__(self, service: Service, order: Order, vocabulary: Vocabulary, request_id: str) -> None:
        """Submit the jobs. Raises `Unavailable` or `QueueFull`."""
        self.order = order
        self.pieces: deque[Piece] = deque()  # bounded by the jobs' `max_tokens`
        self.changed = asyncio.Event()
        self.error: ApiError | None = None
        self._service = service
        self._choices = [Choice(i, vocabulary, order.stops, streamed=order.stream) for i in range(len(order.jobs))]
        self._running = set(range(len(order.jobs)))
        jobs = [replace(job, request_id=request_id) for job in order.jobs]
        self._meter = Meter(jobs, vocabulary.bytes_of)
        self._job_ids = service.submit(jobs, self._deliver)

    @property
    def ended(self) -> bool:
        return not self._running

    def fail(self, error: ApiError) -> None:
        """End with `error` and cancel the jobs. Does nothing to a generation that has ended."""
        if self._running:
            self.error = error
            for index in list(self._running):
                self._cancel(index)
            self.changed.set()

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has, and as cached only if none of them computed it."""
        n = self.order.n
        firsts = range(0, len(self._choices), n)
        prompt_tokens = sum(len(self.order.jobs[first].prompt) for first in firsts)
        cached_tokens = sum(min(each.cached_tokens for each in self._choices[first : first + n]) for first in firsts)
        completion_tokens = sum(choice.num_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def _deliver(self, index: int, event: Output | Failure) -> None:
        if index not in self._running:
            return
        if isinstance(event, Failure):
            self.fail(ApiError(event.status, event.reason))
            return
        self._meter.token(index, event)
        if piece := self._choices[index].add(event):
            self.pieces.append(piece)
            self.changed.set()
            if event.finish_reason:
                self._end(index)
            elif piece.finish_reason:
                self._cancel(index)

    def _end(self, index: int) -> None:
        self._running.remove(index)
        if not self._running:
            self._meter.end(self.usage(), self.error.status if self.error else None)

    def _cancel(self, index: int) -> None:
        self._end(index)
        # Deferred, because `_deliver` must not call the service, and may even run before `submit` has returned.
        asyncio.get_running_loop().call_soon(lambda: self._service.cancel(self._job_ids[index]))
