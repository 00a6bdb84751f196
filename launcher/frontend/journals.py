"""The master copy of each open job's journal, from which a new controller goes on. It does no I/O."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from ipc.pictures import Pixels, WantPixels
from ipc.sampling import Token
from launcher.protocol.jobs import (
    Accepted,
    Cancel,
    Choices,
    Closed,
    Entry,
    Failure,
    Job,
    JobEvent,
    Notes,
    Output,
    Recall,
    Resubmit,
    Resubmitted,
    Submit,
    Tokens,
    Waypoint,
)

# It gets a job's index in its request, and its next event.
Deliver = Callable[[int, Accepted | Output | Failure | Waypoint], None]
CRASHES_TO_FAIL = 3
_CRASHES = Failure(500, "This request crashes every controller that handles it.")


def new_id() -> int:
    """A random id, long enough that no two front ends pick the same. It is never 0."""
    return secrets.randbits(62) + 1


@dataclass(eq=False)
class _Request:
    deliver: Deliver
    journals: dict[int, "_Journal"] = field(default_factory=dict)  # those that are open, by id
    is_accepted: bool = False


@dataclass(eq=False, slots=True)
class _Journal:
    id: int
    index: int
    request: _Request
    job: Job
    output: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    notes: Notes = field(default_factory=Notes)
    noted_at: int = 0  # the output's length when `notes` came. A later token clears their strikes.
    crashes: int = 0  # of controllers that were working on it
    is_cancelled: bool = False  # A cancelled job stays only while a worker may ask for its pixels.

    def entry(self) -> Entry:
        notes = self.notes if len(self.output) == self.noted_at else Notes(self.cached_tokens)
        return Entry(self.id, self.job.sampling.choice, list(self.output), notes)


class Journals:
    def __init__(self, tell_controller: Callable[[object], None], make_id: Callable[[], int] = new_id) -> None:
        self._tell, self._make_id = tell_controller, make_id
        self._open: dict[int, _Journal] = {}

    def __len__(self) -> int:
        return len(self._open)

    def submit(self, jobs: Sequence[Job], deliver: Deliver, *, was_accepted: bool = False) -> list[int]:
        """Returns the jobs' ids. A new request's first event is `Accepted`, or a `Failure` that stands for all jobs."""
        request = _Request(deliver, is_accepted=was_accepted)
        for index, job in enumerate(jobs):
            journal = _Journal(self._make_id(), index, request, job)
            self._open[journal.id] = request.journals[journal.id] = journal
        self._submit(request)
        return list(request.journals)

    def cancel(self, job_id: int) -> None:
        """Free a job's blocks and deliver no more of it. Harmless once the job has ended."""
        if (journal := self._open.get(job_id)) and not journal.is_cancelled:
            journal.is_cancelled = True
            self._tell(Cancel(job_id))
            if not journal.job.pictures:
                self._close([journal])

    def recall(self, recall: Recall) -> None:
        """Submit every open job to a new controller. A job fails once `CRASHES_TO_FAIL` controllers have died on it."""
        if suspect := self._open.get(recall.suspect):
            suspect.crashes += 1
            if suspect.crashes >= CRASHES_TO_FAIL:
                self._end(suspect, _CRASHES)
        self._close([journal for journal in self._open.values() if journal.is_cancelled])
        for journal in self._open.values():
            if journal.job.is_traced:
                journal.request.deliver(journal.index, Waypoint("lost its controller"))
        self._tell(Resubmit(recall.epoch))
        for request in dict.fromkeys(journal.request for journal in self._open.values()):
            self._submit(request)
        self._tell(Resubmitted())

    def hear_tokens(self, tokens: Tokens) -> None:
        numbers = iter(tokens.plain)
        for job_id, position, token in zip(numbers, numbers, numbers, strict=True):
            if journal := self._open.get(job_id):
                self._take(journal, position, Output(Token(token), None, journal.cached_tokens, tokens.replica))

    def hear_event(self, message: JobEvent) -> None:
        if not (journal := self._open.get(message.job_id)):
            return
        match event := message.event:
            case Output():
                journal.cached_tokens = event.cached_tokens
                self._take(journal, message.position, event)
            case Accepted():
                journal.request.is_accepted = True
                journal.request.deliver(journal.index, event)
            case Waypoint() if not journal.is_cancelled:
                journal.request.deliver(journal.index, event)
            case Notes():
                journal.notes, journal.noted_at, journal.cached_tokens = event, len(journal.output), event.cached_tokens
            case WantPixels():
                self._tell(Pixels(event.lease, event.picture, journal.job.pixels[event.picture]))
            case Failure():
                self._end(journal, event)
            case Closed():
                self._close([journal])

    def _submit(self, request: _Request) -> None:
        prompts = []
        for _, group in groupby(request.journals.values(), key=lambda each: id(each.job.prompt)):
            choices = list(group)
            prompts.append(Choices(replace(choices[0].job, pixels=()), [each.entry() for each in choices]))
        self._tell(Submit(prompts, request.is_accepted))

    def _take(self, journal: _Journal, position: int, output: Output) -> None:
        """Only the token at the next position counts, so none is delivered twice."""
        if position != len(journal.job.prompt) + len(journal.output):
            return
        journal.output.append(output.token.id)
        if output.finish_reason:
            self._end(journal, output)
        elif not journal.is_cancelled:
            journal.request.deliver(journal.index, output)

    def _end(self, journal: _Journal, last: Output | Failure) -> None:
        request = journal.request
        self._close([journal] if request.is_accepted else list(request.journals.values()))
        if not journal.is_cancelled:
            request.deliver(journal.index, last)

    def _close(self, journals: list[_Journal]) -> None:
        for journal in journals:
            del self._open[journal.id], journal.request.journals[journal.id]
