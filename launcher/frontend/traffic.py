"""Requests as their clients see them: tokens, waits and endings. The API reports here, so the counts equal `usage`."""

import logging
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.protocol.jobs import Job, Output

log = logging.getLogger(__name__)
prompt_log = logging.getLogger("launcher.prompts")  # silent without --log-prompts

BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
_RECENT_SAMPLES = 4096


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    total_s: float = 0.0


class Durations:
    """One kind of wait: a histogram of all of them for each replica, and the newest as they were."""

    def __init__(self) -> None:
        self.histograms: defaultdict[str, Histogram] = defaultdict(Histogram)
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_SAMPLES)

    def add(self, replica: str, began: float, ended: float) -> None:
        histogram, seconds = self.histograms[replica], ended - began
        histogram.counts[bisect_left(BOUNDS_S, seconds)] += 1
        histogram.total_s += seconds
        self._recent.append((ended, seconds))

    def since(self, start: float) -> list[float]:
        """Those that ended after this reading of the monotonic clock, shortest first."""
        found = []
        for ended, seconds in reversed(self._recent):
            if ended <= start:
                break
            found.append(seconds)
        return sorted(found)


class Traffic:
    def __init__(self) -> None:
        self.first_token, self.between_tokens, self.whole = Durations(), Durations(), Durations()
        self.outcomes = Counter(finished=0, failed=0, cancelled=0)
        # by replica
        self.prompt_tokens: Counter[str] = Counter()
        self.cached_tokens: Counter[str] = Counter()
        self.generated_tokens: Counter[str] = Counter()


TRAFFIC = Traffic()  # Like the log, it belongs to the process.


class Meter:
    """Follows one request, from just before its jobs are submitted."""

    def __init__(self, jobs: Sequence[Job], bytes_of: Callable[[int], bytes], reply_id: str) -> None:
        self._began = time.monotonic()
        self._token_times: list[float | None] = [None] * len(jobs)  # of each choice's latest
        self._replica = ""  # of the latest token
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
        TRAFFIC.generated_tokens[output.replica] += 1
        if before is None:
            TRAFFIC.first_token.add(output.replica, self._began, now)
        else:
            TRAFFIC.between_tokens.add(output.replica, before, now)

    def served_by(self, replica: str) -> None:
        """A replica has computed a prompt for which no token was asked."""
        self._replica = replica

    def end(self, usage: dict[str, Any], error_status: int | None) -> None:
        """Call it once. A status below 500 means that the client left."""
        now = time.monotonic()
        outcome = "finished" if error_status is None else "cancelled" if error_status < 500 else "failed"
        TRAFFIC.outcomes[outcome] += 1
        if self._replica:  # Otherwise no replica is known to have computed its prompt.
            TRAFFIC.prompt_tokens[self._replica] += usage["prompt_tokens"]
            TRAFFIC.cached_tokens[self._replica] += usage["prompt_tokens_details"]["cached_tokens"]
        if error_status is None:
            TRAFFIC.whole.add(self._replica, self._began, now)
        log.debug("%s: %d tokens in %.3f s", outcome, usage["completion_tokens"], now - self._began, extra=self._extra)
