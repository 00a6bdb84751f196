"""The router's records: all that is needed to go on with a request anywhere."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from ipc.leases import Report, Source
from ipc.sampling import Token
from launcher.protocol.jobs import Failure, Job, Output

STRIKES_TO_SUSPECT = 2


@dataclass
class Totals:
    """Of one replica's name, since the cluster started."""

    computed_prompt_tokens: int = 0
    generated_tokens: int = 0
    steps: int = 0
    step_s: float = 0.0
    hand_offs: int = 0  # requests that came to it from a prefill replica
    resumed: int = 0  # requests that went on here after losing their worker
    preemptions: int = 0
    draft_tokens: int = 0
    kept_draft_tokens: int = 0

    def count_step(self, report: Report) -> None:
        self.steps += report.step_s > 0
        self.step_s += report.step_s
        self.draft_tokens += report.drafted
        self.kept_draft_tokens += report.drafts_kept


@dataclass(eq=False)
class ReplicaView:
    """A replica as the router sees it."""

    name: str
    role: str
    node: str
    manager: str
    totals: Totals
    ready: bool = False
    has_computed: bool = False  # for any request, since it last started
    doubted: bool = False  # A failure may be its own or a request's, and it has yet to pass a probe.
    last_lease: int = 0
    leases: dict[int, "Lease"] = field(default_factory=dict)
    abandoned: list[int] = field(default_factory=list)  # leases whose worker SIGKILL has not ended
    keys: set[bytes] = field(default_factory=set)  # a hint of what its pool holds

    @property
    def running(self) -> int:
        return sum(lease.has_writer for lease in self.leases.values())

    @property
    def waiting(self) -> int:
        """Requests that will finish here, and wait for blocks or for their prompt's KV."""
        return sum(lease.journal.home is lease and not lease.has_writer for lease in self.leases.values())


class LeaseState(Enum):
    FILLING = auto()  # The manager owes an answer to `Open` or `Feed`.
    FILLED = auto()  # No worker has had it.
    RUNNING = auto()
    LEAVING = auto()  # `Withdraw` was sent.
    SEALED = auto()  # Its worker let go or was reaped. It will never be written again.


@dataclass(eq=False)
class Lease:
    id: int
    journal: "Journal"
    replica: ReplicaView
    tokens_told: int  # how many of the journal's tokens its manager knows
    lends: bool = False  # see `Open.lends`
    state: LeaseState = LeaseState.FILLING
    blocks: list[int] = field(default_factory=list)  # empty until the manager admits it
    count: int = 0  # tokens whose KV it holds
    offered: int = 0  # the most of those that were fed to another lease
    blocks_published: int = 0

    @property
    def has_writer(self) -> bool:
        return self.state in (LeaseState.RUNNING, LeaseState.LEAVING)

    def as_source(self, count: int) -> Source:
        return Source(self.id, self.replica.name, list(self.blocks), count)


@dataclass(eq=False)
class Journal:
    """A request has at most two leases. It will finish on `home`, and `donor` holds KV that `home` lacks.

    A donor is the home that it had before a crash or a drain, a lease on a prefill replica that computes its prompt,
    or one on another host that lends a cached prefix.
    """

    id: int
    job: Job
    deliver: Callable[[Output | Failure], None]
    root: bytes
    tokens: list[int]
    keys: list[bytes]  # of the prompt's full blocks
    scores: list[Token] = field(default_factory=list)  # of the prompt's tokens, from the second
    home: Lease | None = None
    donor: Lease | None = None
    queued: bool = False
    ended: bool = False  # Its client has had all that it will get.
    deserted: bool = False  # Its client has left.
    releasing: bool = False  # Its leases are to end: it has ended, or starts again from its tokens.
    private: bool = False  # It finds only its own blocks, and leaves none behind.
    keep_blocks: bool = True  # those that it computed
    may_borrow: bool = True
    interrupted: bool = False  # It has lost its worker, and has not been placed since.
    cached_tokens: int = 0
    found: dict[str, int] = field(default_factory=dict)  # its prompt's tokens in each tier, before it was placed
    first_computed: int | None = None  # the earliest position from which it has been placed
    has_progress: bool = False
    strikes: int = 0  # deaths of its worker since its last token
    convictions: int = 0  # deaths in a step that it had to itself, since its last progress
    refunds: list[Callable[[], None]] = field(default_factory=list)  # of the restarts that those deaths spent

    @property
    def leases(self) -> list[Lease]:
        return [lease for lease in (self.home, self.donor) if lease]

    @property
    def max_len(self) -> int:
        return len(self.job.prompt) + self.job.max_tokens

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        """Once it has output."""
        if self.tokens[-1] in self.job.end_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.max_len else None

    @property
    def may_be_poison(self) -> bool:
        """Then it goes on even if it is deserted: only its conviction refunds the restarts that it caused."""
        return self.strikes > 0 and not self.has_output

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.job.prompt)
