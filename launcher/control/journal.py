"""The controller's working copy of each job's journal, and the leases that hold its KV."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal, NamedTuple

from ipc.leases import Owner, Source
from ipc.sampling import Token
from launcher.control.shares import Request
from launcher.protocol.jobs import Job, Notes
from launcher.protocol.mail import Address

if TYPE_CHECKING:
    from launcher.control.units import Replica

STRIKES_TO_SUSPECT = 2


class LeaseState(Enum):
    """docs/architecture.md has the table of transitions."""

    FILLING = auto()  # The cache manager has yet to answer `Open` or `Feed`.
    FILLED = auto()  # Its blocks are ready, and no worker has had it.
    RUNNING = auto()  # `Place` was sent, so a worker may write to it.
    LEAVING = auto()  # `Withdraw` was sent. The worker may write to it until it reports that it has let go.
    SEALED = auto()  # No worker will write to it again. It can only be the source of another lease, or end.


@dataclass(eq=False)
class Lease:
    """A job's hold on blocks in one replica's pool. The cache manager's side of it is an `Allocation`."""

    id: int
    journal: "Journal"
    replica: "Replica"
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


class Charge(NamedTuple):
    """A restart that was taken from a replica's budget."""

    replica: str
    at: float


@dataclass(eq=False)
class Journal:
    """A job has at most two leases. It will finish on `home`, and `donor` holds KV that `home` lacks.

    A donor is the home that the job had before a crash or a drain, a lease on a prefill replica that computes its
    prompt, or a lease on another host that lends a cached prefix.
    """

    id: int  # in order of arrival at this controller
    front_end: Address
    job_id: int  # by which its front end knows it
    job: Job
    tokens: list[int]
    request: Request
    root: bytes = b""
    keys: list[bytes] = field(default_factory=list)  # of the prompt's full blocks, or of all once it has given way
    scores: list[Token] = field(default_factory=list)  # of the prompt's tokens, from the second
    home: Lease | None = None
    donor: Lease | None = None
    queued: bool = False
    ended: bool = False  # Its client has had all that it will get.
    deserted: bool = False  # Its client has left.
    lacks_pixels: bool = False  # Its front end has gone, and had the only copy of its images.
    releasing: bool = False  # Its leases must end, because the job has ended or is to start again from its tokens.
    gives_way: bool = False  # It is releasing so that another job can have its slot or its blocks.
    # A job that has given way does not do so again until it has this many full blocks, which is one more than it had.
    blocks_owed: int = 0
    charged: int = 0  # Tokens before this position are not charged to its tenant again.
    private: bool = False  # It finds only its own blocks, and no other job can find them.
    keep_blocks: bool = True  # Whether the blocks that it computed stay cached once it has ended.
    may_borrow: bool = True  # It may still look for its prefix on another host.
    interrupted: bool = False  # It has lost its worker, and has not been placed since.
    is_resubmitted: bool = False  # An earlier controller may have left blocks of it in the cache.
    cached_tokens: int = 0
    found: dict[str, int] = field(default_factory=dict)  # its prompt's tokens in each tier, before it was placed
    first_computed: int | None = None  # the earliest position from which it has been placed
    has_progress: bool = False
    strikes: int = 0  # deaths of its worker since its last token
    convictions: int = 0  # deaths in a step that it had to itself, since its last progress
    # one for each strike, to be refunded if the job proves to be poison
    charges: list[Charge] = field(default_factory=list)

    def note_earlier_progress(self) -> None:
        """An earlier controller has placed it, and has counted what it found in the cache."""
        self.has_progress, self.may_borrow, self.first_computed = True, False, self.cached_tokens

    @property
    def leases(self) -> list[Lease]:
        return [lease for lease in (self.home, self.donor) if lease]

    @property
    def owner(self) -> Owner:
        request = self.request
        return Owner(request.share.name, request.share.weight, request.id, request.priority)

    @property
    def notes(self) -> Notes:
        return Notes(self.cached_tokens, self.strikes, self.convictions)

    @property
    def max_len(self) -> int:
        return len(self.job.prompt) + self.job.max_tokens

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        """Why the job has ended, or None if it goes on. Read it only once the job has output."""
        if self.tokens[-1] in self.job.end_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.max_len else None

    @property
    def may_be_poison(self) -> bool:
        """Whether it may have killed a worker.

        Such a job goes on even if its client has left, since only its conviction refunds the restarts that it caused.
        """
        return self.strikes > 0 and not (self.has_output or self.lacks_pixels)

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.job.prompt)
