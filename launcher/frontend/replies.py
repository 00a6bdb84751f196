"""Counts every HTTP reply, and logs it under its request's id. A poll is logged only if it fails, and then seldom."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from launcher.frontend.tracing.timeline import Timeline
from launcher.protocol.tenants import Tenant

log = logging.getLogger(__name__)

NO_ROUTE = "other"
CLIENT_LEFT = 499  # as in nginx's log. No client is sent it.
_POLL_LINE_INTERVAL_S = 60
_POLLED_ROUTES = frozenset(
    {"/ping", "/health", "/metrics", "/", "/static/{name}", "/v1/cluster", "/v1/cluster/history", "/v1/cluster/logs"}
)
ANSWERING_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
# Prometheus sees no increase in a series that begins at 1, so those that an alert reads begin at 0.
_WATCHED = [
    *((route, status) for route in ANSWERING_ROUTES for status in (200, 429, 500, 503)),
    (NO_ROUTE, 503),
]


@dataclass
class Reply:
    request_id: str
    asked: str  # such as "GET /health from 127.0.0.1"
    route: str = NO_ROUTE  # as declared, so that no client can add a label
    reply_id: str = ""  # of an answer
    cause: str = ""  # of an error
    began: float = field(default_factory=time.monotonic)
    status: int = 0  # once it has ended
    tenant: Tenant = field(default_factory=Tenant)  # once its key has been checked
    timeline: Timeline | None = None  # if it is traced

    @property
    def has_ended(self) -> bool:
        return bool(self.status)


class Replies:
    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(_WATCHED, 0))  # by route and status
        self._taken: Counter[tuple[str, int]] = Counter()
        self._last_lines: dict[tuple[str, int], tuple[float, int]] = {}  # of polls: when, and the count then

    def take_counts(self) -> dict[str, dict[str, float]]:
        """Since the last call."""
        counts: dict[str, dict[str, float]] = {}
        for (route, status), count in self.counts.items():
            counts.setdefault(route, {})[str(status)] = count - self._taken[route, status]
        self._taken = self.counts.copy()
        return counts

    def end(self, reply: Reply, status: int) -> None:
        """Only a reply's first end counts."""
        if reply.has_ended:
            return
        reply.status, key, now = status, (reply.route, status), time.monotonic()
        self.counts[key] += 1
        is_poll = reply.route in _POLLED_ROUTES or key == (NO_ROUTE, 503)  # Turned-away connections come in floods too.
        is_error, unlogged = status >= 400 and status != CLIENT_LEFT, 0
        if is_poll:
            logged_at, count_then = self._last_lines.get(key, (now - 2 * _POLL_LINE_INTERVAL_S, 0))
            if not is_error or now - logged_at < _POLL_LINE_INTERVAL_S:
                return
            self._last_lines[key], unlogged = (now, self.counts[key]), self.counts[key] - count_then - 1
        text = f"{status} for {reply.asked}, after {now - reply.began:.3f} s"
        text += f": {reply.cause}" if reply.cause else ""
        text += f" ({unlogged} more like it since the last such line)" if unlogged else ""
        level = logging.INFO if is_error else logging.DEBUG
        if status >= 500 and not is_poll:
            level = logging.WARNING
        extra = {"request": reply.request_id} | ({"reply": reply.reply_id} if reply.reply_id else {})
        log.log(level, "%s", text, extra=extra)


REPLIES = Replies()  # Like the log, it belongs to the process.
