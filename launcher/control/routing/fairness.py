"""Which queued job is next, and which running job gives way to it.

Tenants are compared by the tokens that they have been served, plus those that their slots will soon bring, over their
weights. A tenant's requests are compared by priority, then by the slots that they hold, then by whose turn it is.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from launcher.control.journal import Journal, Lease
from launcher.control.shares import Request, Share
from launcher.control.state import State
from launcher.protocol.tenants import Tenant

_BLOCKS_AHEAD = 4  # A slot counts as this many blocks of service. With fewer, slots change hands more often.
_PROMPT_TOKEN = 0.25  # A prompt's token costs this share of an answer's, since a step computes many at once.


class Exchange(NamedTuple):
    giver: Journal
    taker: Journal


class Fairness:
    def __init__(self, state: State) -> None:
        self._state, self._queue, self._block_size = state, state.queue, state.config.block_size

    # Accounts

    def open_request(self, tenant: Tenant, priority: int) -> Request:
        queue, number = self._queue, self._state.new_id()
        share = queue.shares.setdefault(tenant.name, Share(tenant.name, tenant.weight))
        share.weight = tenant.weight
        share.requests += 1
        queue.requests += 1
        return Request(number, share, priority, number)

    def add(self, journal: Journal) -> None:
        journal.request.jobs[journal] = None
        journal.request.share.jobs += 1

    def remove(self, journal: Journal) -> None:
        queue, request, share = self._queue, journal.request, journal.request.share
        self.file(journal)
        del request.jobs[journal]
        share.jobs -= 1
        if not request.jobs:
            queue.deadlines.pop(request, None)
            queue.requests -= 1
            share.requests -= 1
            if not share.requests:
                del queue.shares[share.name]

    def file(self, journal: Journal, *, queued: bool = False, seated: bool = False) -> None:
        """Record that a job is queued, or holds a slot (is seated), or neither, as while it gives up its slot."""
        queue, request, share = self._queue, journal.request, journal.request.share
        was_queued, was_seated = journal.queued, journal in request.seated
        if (queued, seated) == (was_queued, was_seated):
            return
        if not share.waiting and (queued or not share.has_run):
            self._raise_level()
        with self._refiling(request):
            if queued and not was_queued:
                insort(request.queued, journal, key=_age)
                queue.length += 1
            elif was_queued and not queued:
                del request.queued[bisect_left(request.queued, journal.id, key=_age)]
                queue.length -= 1
            if seated and not was_seated:
                request.seated[journal], share.has_run = None, True
                share.slots += 1
            elif was_seated and not seated:
                del request.seated[journal]
                share.slots -= 1
            if seated != was_seated and request.queued and not journal.ended:
                request.turn = self._state.new_id()
        journal.queued, queue.has_changed = queued, True
        if share.waiting:
            queue.waiting[share] = None
        else:
            queue.waiting.pop(share, None)

    def charge(self, lease: Lease) -> None:
        """Charge the tenant for what was computed since the last call. Cached or recomputed tokens are free."""
        journal = lease.journal
        if lease.count > journal.charged:
            of_prompt = max(min(lease.count, len(journal.job.prompt)) - journal.charged, 0)
            of_answer = lease.count - journal.charged - of_prompt
            share = journal.request.share
            share.service += (of_answer + of_prompt * _PROMPT_TOKEN) / share.weight
            journal.charged = lease.count
        if 0 < journal.blocks_owed <= lease.count // self._block_size:
            journal.blocks_owed, self._queue.has_changed = 0, True

    @contextmanager
    def _refiling(self, request: Request) -> Iterator[None]:
        """Keeps the tenant's sorted lists in order while the block changes the request's sort key."""
        files = (request.share.waiting, request.queued), (request.share.holding, request.seated)
        for file, jobs in files:
            if jobs:
                del file[bisect_left(file, request.filing)]
        yield
        for file, jobs in files:
            if jobs:
                insort(file, request.filing)

    def _raise_level(self) -> None:
        """Raise every tenant's service to a common floor, so that one that was idle has not saved up a claim.

        The floor is the least service among the tenants that wait. It is never so high that a newcomer would not be
        owed a slot.
        """
        queue, shares = self._queue, self._queue.shares.values()
        ahead = max((self._due(share, 0) for share in shares if share.slots), default=queue.level)
        queue.level = max(queue.level, min([ahead, *(share.service for share in queue.waiting)]))
        for share in shares:
            share.service = max(share.service, queue.level)

    # Choices

    def next_job(self) -> Journal:
        """The queued job whose turn it is. The queue must not be empty."""
        return _first_job(min(self._queue.waiting, key=self._claim))

    def find_exchange(self, can_give: Callable[[Journal], bool]) -> Exchange | None:
        """When no slot is free: a job that owes its slot to a queued one. The next exchange never undoes this one."""
        queue = self._queue
        if not (queue.length and queue.has_changed):
            return None
        claimant = min(queue.waiting, key=self._claim)
        for holder in self._owing_tenants(claimant):
            if giver := _find_giver((each.request for each in reversed(holder.holding)), can_give):
                return Exchange(giver, _first_job(claimant))
        for share in queue.waiting:
            if giver := _find_giver(_owing_requests(share), can_give):
                return Exchange(giver, _first_job(share))
        queue.has_changed = False
        return None

    def _owing_tenants(self, claimant: Share) -> list[Share]:
        holders = [share for share in self._queue.shares.values() if share.slots]
        if len(holders) == 1 and not claimant.has_run:  # Even the only slot is given up for a newcomer.
            return holders
        due = self._due(claimant, claimant.slots + 1)
        owing = [share for share in holders if self._due(share, share.slots - 1) >= due]
        return sorted(owing, key=lambda share: -self._due(share, share.slots - 1))

    def _claim(self, share: Share) -> tuple[float, int]:
        return self._due(share, share.slots + 1), share.waiting[0].turn

    def _due(self, share: Share, slots: int) -> float:
        """The service that the tenant would soon have with so many slots. Its first slot adds nothing."""
        return share.service + (slots - 1) * _BLOCKS_AHEAD * self._block_size / share.weight


def _age(journal: Journal) -> int:
    return journal.id


def _first_job(share: Share) -> Journal:
    return share.waiting[0].request.queued[0]


def _owing_requests(share: Share) -> Iterator[Request]:
    """The tenant's running requests that owe a slot to its first waiting one.

    Requests of one job each and of one priority owe each other nothing, so they run in the order of their arrival.
    """
    first = share.waiting[0]
    for holder in reversed(share.holding):
        has_all = holder.slots == share.slots and len(holder.request.jobs) > len(first.request.jobs)
        is_ahead = holder.slots >= first.slots + 2 or (has_all and not first.request.has_begun)
        if holder.priority < first.priority or (holder.priority == first.priority and not is_ahead):
            return
        yield holder.request


def _find_giver(requests: Iterable[Request], can_give: Callable[[Journal], bool]) -> Journal | None:
    """The job that got its slot last has least to lose."""
    return next((job for request in requests for job in reversed(request.seated) if can_give(job)), None)
