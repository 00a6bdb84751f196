"""The bounds on the queue. Each turns a request away with a 429. None applies to one that was accepted before."""

from launcher.control.shares import Request
from launcher.control.state import State
from launcher.protocol.jobs import MAX_OPEN_JOBS, QUEUE_FULL, Failure
from launcher.protocol.tenants import Tenant

# A tenant may hold at most this many times the places that are still free, which keeps the last ones for other tenants.
_MOST_OVER_ROOM = 3


def has_limit(state: State, tenant: Tenant) -> bool:
    return bool(tenant.max_concurrency or state.config.max_concurrency)


def find_refusal(state: State, tenant: Tenant, jobs: int) -> Failure | None:
    queue, most = state.queue, state.config.max_concurrency
    share = queue.shares.get(tenant.name)
    if share and tenant.max_concurrency and share.requests >= tenant.max_concurrency:
        reason = f"The tenant {tenant.name} has its limit of {tenant.max_concurrency} open request(s): try again later."
        return Failure(429, reason, "tenant_limit")
    if (room := MAX_OPEN_JOBS - len(state.journals) - jobs) < 0:
        return Failure(429, QUEUE_FULL, "queue_full")
    if most and queue.requests >= most:
        return Failure(429, f"The queue is full, at --max-concurrency ({most}): try again later.", "queue_full")
    if share and tenant.has_rivals:
        has_most_requests = most and share.requests + 1 > _MOST_OVER_ROOM * (most - queue.requests - 1)
        if has_most_requests or share.jobs + jobs > _MOST_OVER_ROOM * room:
            reason = f"The rest of the queue is kept for other tenants than {tenant.name}: try again later."
            return Failure(429, reason, "tenant_limit")
    return None


def take_overdue(state: State) -> list[Request]:
    """The requests that have not begun within --max-waiting-time.

    A request's time counts from the first tick after its arrival, so it never waits for less than that.
    """
    deadlines, overdue = state.queue.deadlines, []
    for request in reversed(deadlines):
        if deadlines[request] is not None:
            break
        deadlines[request] = state.now + state.config.max_waiting_time
    for request, deadline in deadlines.items():
        if deadline is None or deadline >= state.now:
            break
        overdue.append(request)
    for request in overdue:
        del deadlines[request]
    return overdue


def waited_too_long(state: State) -> Failure:
    seconds = state.config.max_waiting_time
    reason = f"The request did not begin within --max-waiting-time ({seconds:g} s): try again later."
    return Failure(429, reason, "queue_timeout")
