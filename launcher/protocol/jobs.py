"""What a front end and the controller say to each other about jobs.

A front end keeps the master copy of each job's journal. So when a new controller sends `Recall`, the front end can
submit all its open jobs again, with their tokens so far.
"""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Literal

from ipc.codec import message
from ipc.pictures import Picture
from ipc.sampling import Sampling, Token
from launcher.protocol.models import FIRST_MODEL
from launcher.protocol.tenants import Tenant

MAX_OPEN_JOBS = 4096  # running and waiting, over the whole cluster
QUEUE_FULL = f"The queue is full, at {MAX_OPEN_JOBS} open choices: try again later."
WaypointKind = Literal[
    "placed", "resumed", "handed off", "preempted", "asked to move", "lost its worker", "lost its controller"
]


@message
class Job:
    """One choice of one prompt, already validated: `len(prompt) + max_tokens` fits the context."""

    prompt: list[int]
    sampling: Sampling
    max_tokens: int  # at least 1
    end_tokens: list[int]  # empty under `ignore_eos`
    cache_salt: str = ""
    request_id: str = ""  # `X-Request-Id`, for the log
    pictures: Sequence[Picture] = ()
    pixels: Sequence[bytes] = ()  # of each picture. They stay in the front end until a worker asks for them.
    model: int = FIRST_MODEL  # for which it was prepared. No other may compute it.
    is_traced: bool = False  # Its front end wants each `Waypoint`.
    priority: int = 0  # among its tenant's, lower first
    tenant: Tenant = field(default_factory=Tenant)

    def for_choice(self, choice: int) -> "Job":
        return self if choice == self.sampling.choice else replace(self, sampling=replace(self.sampling, choice=choice))


@message
class Notes:
    """What a later controller must know of a job, beside its tokens."""

    cached_tokens: int = 0
    strikes: int = 0
    convictions: int = 0


@message
class Entry:
    """One job's journal, as its front end has it."""

    job_id: int
    choice: int
    output: list[int]
    notes: Notes


@message
class Choices:
    """The jobs of one prompt. They differ only in `sampling.choice`, so all else is sent once."""

    job: Job
    entries: list[Entry]


@message
class Submit:
    """Front end to controller: start all of a request's jobs, or none."""

    prompts: list[Choices]
    was_accepted: bool = False  # by an earlier controller, so no limit can turn it away


@message
class Cancel:
    job_id: int


@message
class Recall:
    """Launcher to front end: there is a new controller."""

    epoch: int
    suspect: int = 0  # the job that the last one was working on when it died


@message
class Resubmit:
    """A front end's answer to `Recall`. All that it said before is for an earlier controller.

    A `Submit` follows for each open request, and then `Resubmitted`.
    """

    epoch: int


@message
class Resubmitted:
    """A lease that none of this front end's jobs has claimed by now is no longer of use to it."""


@message
class Accepted:
    """The request has passed the queue's limits. It is sent for the first job only, and stands for all of them."""

    may_wait_s: float | None = None  # If it has not begun after so long, it is turned away after all.


@message
class Output:
    """A job's next token. The last has a `finish_reason`; under "stop", its token is the end token."""

    token: Token
    finish_reason: Literal["stop", "length"] | None
    cached_tokens: int
    replica: str = ""  # that computed it
    prompt_scores: Sequence[Token] = ()  # With the first token, under `score_prompt`: of all but the prompt's first.


@message
class Failure:
    """A job's end without an answer."""

    status: int  # 400 if it contradicts itself, 500 if computing it failed, 503 if the cluster is down, 429 if full
    reason: str
    code: str | None = None


@message
class Waypoint:
    """A turn in a job's path, for the log and for its trace."""

    kind: WaypointKind
    replica: str = ""
    kv_tokens: int = 0  # how many of its tokens have their KV there
    tokens: int = 0
    source: str = ""  # the replica that it was handed off from

    def __str__(self) -> str:
        what = f"{self.kind} from {self.source}" if self.source else self.kind
        return f"{what}, with the KV of {self.kv_tokens} of {self.tokens} tokens"


@message
class Closed:
    """The end of a cancelled job that has pictures: no worker will ask for its pixels any more."""


@message
class JobEvent:
    """Controller to front end. `event` may also be a worker's `WantPixels`, which the front end answers."""

    job_id: int
    event: object
    position: int = 0  # of an `Output`'s token


@message
class Tokens:
    """Controller to front end, in place of an `Output` for each token that has nothing else to tell."""

    replica: str
    plain: list[int] = field(default_factory=list)  # a job's id, a position and the token there, in turn
