"""Counts requests as their clients see them: tokens, waits and endings. So the counts equal the replies' `usage`."""

import logging
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from launcher.frontend.reply.choice import Usage
from launcher.protocol.events import BOUNDS_S, MOST_WAITS, Counts, Figures
from launcher.protocol.jobs import Job, Output

log = logging.getLogger(__name__)
prompt_log = logging.getLogger("launcher.prompts")  # silent without --log-prompts


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    total_s: float = 0.0


class Durations:
    """One kind of wait: a histogram for each replica, and the newest values themselves."""

    def __init__(self) -> None:
        self.histograms: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.newest: deque[float] = deque(maxlen=MOST_WAITS)

    def add(self, replica: str, seconds: float) -> None:
        histogram = self.histograms[replica]
        histogram.counts[bisect_left(BOUNDS_S, seconds)] += 1
        histogram.total_s += seconds
        self.newest.append(seconds)

    def take_counts(self) -> dict[str, dict[str, float]]:
        histograms, self.histograms = self.histograms, defaultdict(Histogram)
        return {
            replica: {str(bucket): count for bucket, count in enumerate(each.counts) if count} | {"sum": each.total_s}
            for replica, each in histograms.items()
        }

    def take_newest(self) -> list[float]:
        newest = list(self.newest)
        self.newest.clear()
        return newest


class Traffic:
    """The figures since the first launcher last asked for them. That launcher keeps the totals."""

    def __init__(self) -> None:
        self.first_token, self.between_tokens, self.whole = Durations(), Durations(), Durations()
        self.outcomes: Counter[str] = Counter()
        self.tokens: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by replica
        self.tenants: defaultdict[str, Counter[str]] = defaultdict(Counter)  # their tokens and outcomes
        self.tenants_first_token, self.tenants_whole = Durations(), Durations()  # by tenant, in place of replica

    def take(self, number: int, replies: dict[str, dict[str, float]]) -> Figures:
        waits = {"first_token": self.first_token, "between_tokens": self.between_tokens, "whole": self.whole}
        counts: Counts = {kind: durations.take_counts() for kind, durations in waits.items()}
        counts["replica"] = {replica: dict(tokens) for replica, tokens in self.tokens.items()}
        counts["requests"], counts["replies"] = {"": dict(self.outcomes)}, replies
        counts["tenant"] = {tenant: dict(own) for tenant, own in self.tenants.items()}
        counts["tenant_first_token"] = self.tenants_first_token.take_counts()
        counts["tenant_whole"] = self.tenants_whole.take_counts()
        self.tenants.clear()
        self.outcomes.clear()
        self.tokens.clear()
        return Figures(number, counts, waits={kind: durations.take_newest() for kind, durations in waits.items()})


TRAFFIC = Traffic()  # Like the log, it belongs to the process.


class Meter:
    """Follows one request, from just before its jobs are submitted."""

    def __init__(self, jobs: Sequence[Job], bytes_of: Callable[[int], bytes], reply_id: str) -> None:
        self._began = time.monotonic()
        self._token_times: list[float | None] = [None] * len(jobs)  # of each choice's latest
        self._replica = ""  # of the latest token
        self._tenant = jobs[0].tenant.name
        self._extra = {"request": jobs[0].request_id}
        prompts = [job.prompt for job in jobs if job.sampling.choice == 0]
        text = f"received: {sum(map(len, prompts))} prompt tokens, {len(jobs)} choice(s), for {reply_id}"
        log.debug("%s", text, extra=self._extra | {"reply": reply_id})
        if prompt_log.isEnabledFor(logging.INFO):
            for prompt in prompts:
                text = b"".join(map(bytes_of, prompt)).decode(errors="replace")
                prompt_log.info("prompt: %r", text, extra=self._extra)

    def token(self, index: int, output: Output) -> None:
        """A token that a choice has taken."""
        now, before = time.monotonic(), self._token_times[index]
        self._token_times[index], self._replica = now, output.replica
        TRAFFIC.tokens[output.replica]["completion_tokens"] += 1
        TRAFFIC.tenants[self._tenant]["completion_tokens"] += 1
        if before is None:
            TRAFFIC.first_token.add(output.replica, now - self._began)
            TRAFFIC.tenants_first_token.add(self._tenant, now - self._began)
        else:
            TRAFFIC.between_tokens.add(output.replica, now - before)

    def served_by(self, replica: str) -> None:
        """A replica has computed a prompt for which no token was asked."""
        self._replica = replica

    def refuse(self) -> None:
        """In place of `end`, for a request that a limit has turned away."""
        TRAFFIC.tenants[self._tenant]["refused"] += 1

    def end(self, usage: Usage, error_status: int | None) -> None:
        """Call it once. A request is cancelled if its client left or asked for what cannot be, and otherwise fails."""
        now = time.monotonic()
        outcome = "finished"
        if error_status is not None:
            outcome = "failed" if error_status >= 500 or error_status == 429 else "cancelled"
        TRAFFIC.outcomes[outcome] += 1
        TRAFFIC.tenants[self._tenant][outcome] += 1
        if self._replica:  # Otherwise no replica is known to have computed its prompt.
            TRAFFIC.tokens[self._replica].update(prompt_tokens=usage.prompt, cached_tokens=usage.cached)
            TRAFFIC.tenants[self._tenant].update(prompt_tokens=usage.prompt, cached_tokens=usage.cached)
        if error_status is None:
            TRAFFIC.whole.add(self._replica, now - self._began)
            TRAFFIC.tenants_whole.add(self._tenant, now - self._began)
        log.debug("%s: %d tokens in %.3f s", outcome, usage.generated, now - self._began, extra=self._extra)
