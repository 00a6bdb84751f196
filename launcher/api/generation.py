"""An order's jobs while they run: the cluster's tokens go in, and pieces of each choice come out."""

import asyncio
import logging
from collections import deque
from dataclasses import replace
from typing import Any

from launcher.api.choice import Choice, Piece
from launcher.api.errors import ApiError
from launcher.api.order import Order
from launcher.api.vocabulary import Vocabulary
from launcher.monitor.traffic import Meter
from launcher.service import Failure, Output, Service

log = logging.getLogger(__name__)


class Generation:
    """Tokens are judged as they arrive, not as they are sent, so a slow reader holds no job past its stop string."""

    def __init__(self, service: Service, order: Order, vocabulary: Vocabulary, request_id: str) -> None:
        """Submit the jobs. Raises `Unavailable` or `QueueFull`."""
        self.order = order
        self.pieces: deque[Piece] = deque()  # bounded by the jobs' `max_tokens`
        self.changed = asyncio.Event()
        self.error: ApiError | None = None
        self._service = service
        self._choices = [Choice(index, vocabulary, order) for index in range(len(order.jobs))]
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
        if self.order.prompt_only:
            self._meter.served_by(event.replica)
        else:
            self._meter.token(index, event)
        try:
            piece = self._choices[index].add(event)
        except Exception:  # It reads text that a client steers, and raising here would end the cluster.
            log.exception("an answer could not be read")
            self.fail(ApiError(500, "The server failed on this request; its log has the cause."))
            return
        if piece:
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
