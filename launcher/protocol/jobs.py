"""What the HTTP API asks of the cluster behind it. Every call is made on the launcher's event loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ipc.pictures import Picture
from ipc.sampling import Sampling, Token

MAX_OPEN_JOBS = 4096  # running and waiting, over the whole cluster


@dataclass(frozen=True)
class Job:
    """One choice of one prompt, already validated: `len(prompt) + max_tokens` fits the context."""

    prompt: list[int]
    sampling: Sampling
    max_tokens: int  # at least 1
    end_tokens: list[int]  # empty under `ignore_eos`
    cache_salt: str = ""
    request_id: str = ""  # `X-Request-Id`, for the log
    pictures: Sequence[Picture] = ()
    pixels: Sequence[bytes] = ()  # of each picture


@dataclass(frozen=True)
class Output:
    """A job's next token. The last has a `finish_reason`; under "stop", its token is the end token."""

    token: Token
    finish_reason: Literal["stop", "length"] | None
    cached_tokens: int
    replica: str = ""  # that computed it
    prompt_scores: Sequence[Token] = ()  # With the first token, under `score_prompt`: of all but the prompt's first.


@dataclass(frozen=True)
class Failure:
    """A job's end without an answer."""

    status: int  # 500 if the request itself is at fault, 503 if the cluster could not serve it
    reason: str


class Unavailable(Exception):
    """The cluster cannot do this now: 503."""


class QueueFull(Exception):
    """`MAX_OPEN_JOBS` would be passed: 429."""


class Service(Protocol):
    def submit(self, jobs: Sequence[Job], deliver: Callable[[int, Output | Failure], None]) -> list[int]:
        """Start all the jobs or none, and return their ids. Raises `Unavailable` or `QueueFull`.

        `deliver` gets a job's index in `jobs` and its next event. It must not block, raise or call the service.
        """

    def cancel(self, job_id: int) -> None:
        """Free a job's blocks and deliver no more of it. Harmless once the job has ended."""

    def has_served(self) -> bool:
        """Whether the cluster has been ready, now or earlier."""

    def unready_reason(self) -> str | None:
        """Why `/health` and a request that arrives now get a 503, or None."""

    def snapshot(self) -> dict[str, Any]:
        """The body of `/v1/cluster`."""

    def stop(self) -> None:
        """Begin to drain, and return at once."""

    def drain_while(self, clients_wait: Callable[[], bool]) -> None:
        """A drain lasts while this is true, as it does while jobs run. Meanwhile `submit` still takes jobs."""

    async def restart(self, name: str | None) -> None:
        """Replace one replica, or each in turn, and wait for it. Raises `Refused` or `Unavailable`."""

    async def scale(self, data_parallel_size: int | None, prefill: int | None, decode: int | None) -> None:
        """Change the numbers of replicas, and wait for it. Raises `Refused` or `Unavailable`."""
