"""A request's jobs while they run: the cluster's tokens go in, and deltas of each choice come out."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from launcher.frontend.errors import ApiError, drop_frames
from launcher.frontend.journals import Journals
from launcher.frontend.memory import Claim
from launcher.frontend.model import ServedModel
from launcher.frontend.replies import Reply
from launcher.frontend.reply.choice import Delta, Usage, make_choices
from launcher.frontend.spec import RequestSpec
from launcher.frontend.traffic import Meter
from launcher.protocol.jobs import Accepted, Failure, Output, Waypoint

log = logging.getLogger(__name__)

# In bytes of Python objects.
_JOB_BYTES = 4096
_ID_BYTES = 40  # a prompt's token, or its offset in an echo
_COPIED_ID_BYTES = 12  # the same in each choice's journal, with the keys of its blocks
_SCORE_BYTES = 320  # a token with its log-probability
_ALTERNATIVE_BYTES = 88
_DELTA_BYTES = 448  # what a token of the answer takes beside its score, until it is sent


def held_bytes(spec: RequestSpec) -> int:
    """What a request takes in the front end before its first token."""
    sampling, tokens = spec.jobs[0].sampling, sum(len(job.prompt) for job in spec.jobs)
    prompts = tokens // spec.n * _ID_BYTES * (2 if spec.echoes else 1) + sum(len(each.text) for each in spec.echoes)
    scores = tokens * _score_bytes(spec) if sampling.score_prompt else 0
    bans = sum(map(len, sampling.bad_words)) * _ID_BYTES
    texts = 2 * len(sampling.grammar) + spec.repeated_bytes
    return len(spec.jobs) * _JOB_BYTES + prompts + tokens * _COPIED_ID_BYTES + scores + bans + texts


def _score_bytes(spec: RequestSpec) -> int:
    return _SCORE_BYTES + _ALTERNATIVE_BYTES * (spec.jobs[0].sampling.logprobs or 0)


class Generation:
    """Tokens are read as they arrive, not as they are sent. So a stop string ends a job even for a slow client."""

    def __init__(
        self, journals: Journals, spec: RequestSpec, model: ServedModel, reply: Reply, *, was_accepted: bool = False
    ) -> None:
        """Submit the jobs. Raises `ApiError`. If it does not raise, the caller must `close` or `discard` the result."""
        self.spec = spec
        self.deltas: deque[Delta] = deque()  # bounded by the claim
        self.changed = asyncio.Event()
        self.on_delta: Callable[[], None] = self.changed.set
        self.error: ApiError | None = None
        self.is_accepted = was_accepted
        self.may_wait_s: float | None = None  # see `Accepted`
        self.has_begun = self.is_superseded = False
        self._journals = journals
        self._choices = make_choices(model.vocabulary, spec)
        self._running = set(range(len(spec.jobs)))
        self._timeline = reply.timeline
        labels: dict[str, Any] = {
            "request_id": reply.request_id,
            "model": model.number,
            "is_traced": bool(self._timeline),
        }
        salt = reply.tenant.salt(spec.jobs[0].cache_salt)
        jobs = [replace(job, tenant=reply.tenant, cache_salt=salt, **labels) for job in spec.jobs]
        self._meter = Meter(jobs, model.vocabulary.bytes_of, reply.reply_id)
        self._token_bytes = _score_bytes(spec) + _DELTA_BYTES
        self._claim = Claim()
        self._claim.grow(held_bytes(spec))
        if self._timeline:
            self._timeline.begin(jobs)
        self._job_ids = journals.submit(jobs, self._deliver, was_accepted=was_accepted)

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

    def supersede(self) -> None:
        """An update has changed the model. If no token has come yet, cancel the jobs, so that they can be made anew."""
        if self._running and not self.has_begun:
            self.is_superseded = True
            self._cancel_jobs()
            self.changed.set()

    def sent(self, delta: Delta) -> None:
        """Release the memory that was claimed for a delta."""
        self._claim.shrink(len(delta.tokens) * (self._token_bytes - _ID_BYTES))  # Its journal keeps the ids.

    def close(self, error: ApiError) -> None:
        """Release its memory. If it has not ended, it fails with `error`."""
        self.fail(error)
        self.deltas.clear()
        self._claim.close()

    def discard(self) -> None:
        """Release a superseded generation without counting it in the metrics. Its successor counts in its place."""
        self._claim.close()

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has, and as cached only if none of them computed it."""
        n = self.spec.n
        firsts = range(0, len(self._choices), n)
        prompt_tokens = sum(len(self.spec.jobs[first].prompt) for first in firsts)
        cached_tokens = sum(min(each.cached_tokens for each in self._choices[first : first + n]) for first in firsts)
        generated = sum(choice.num_tokens for choice in self._choices)
        return Usage(prompt_tokens, cached_tokens, generated, sum(choice.reasoning_tokens for choice in self._choices))

    def _deliver(self, index: int, event: Accepted | Output | Failure | Waypoint) -> None:
        if index not in self._running:
            return
        if self._timeline:
            self._timeline.hear(index, event)
        if isinstance(event, Output):
            if not self.has_begun:
                self.has_begun = True
                self.changed.set()
            self._take(index, event)
        elif isinstance(event, Failure):
            if event.status == 429:  # A limit can still turn away a request that was accepted and has not begun.
                self.is_accepted = False
                self._meter.refuse()
            self.fail(ApiError(event.status, event.reason, code=event.code))
        elif isinstance(event, Accepted):
            self.is_accepted, self.may_wait_s = True, event.may_wait_s
            self.changed.set()

    def _take(self, index: int, event: Output) -> None:
        if self.spec.prompt_only:
            self._meter.served_by(event.replica)
        else:
            self._meter.token(index, event)
        try:
            self._claim.grow(self._token_bytes, has_begun=True)
            delta = self._choices[index].add(event)
        except ApiError as error:
            drop_frames(error)
            self.fail(error)
            return
        # A client steers this text. If a parser's bug raised here, it would hold up other clients' tokens.
        except Exception:
            log.exception("an answer could not be read")
            self.fail(ApiError(500, "The server failed on this request; its log has the cause."))
            return
        if delta:
            self.deltas.append(delta)
            self.on_delta()
            if self._timeline and delta.finish_reason:
                self._timeline.finish(index, delta.finish_reason)
            if event.finish_reason:
                self._end(index)
            elif delta.finish_reason:  # A stop string or a tool call ended it, which the worker cannot know.
                self._cancel(index)

    def _end(self, index: int) -> None:
        self._running.remove(index)
        self.changed.set()
        if self.is_accepted and not self._running:
            self._meter.end(self.usage(), self.error.status if self.error else None)
            if self._timeline:
                self._timeline.usage = self.usage()

    def _cancel_jobs(self) -> None:
        for job_id in self._job_ids:
            self._journals.cancel(job_id)

    def _cancel(self, index: int) -> None:
        self._end(index)
        self._journals.cancel(self._job_ids[index])
