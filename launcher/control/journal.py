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
    FILLING = auto()  # The manager owes an answer to `Open` or `Feed`.
    FILLED = auto()  # No worker has had it.
    RUNNING = auto()
    LEAVING = auto()  # `Withdraw` was sent.
    SEALED = auto()  # Its worker let go or was reaped. It will never be written again.


@dataclass(eq=False)
class Lease:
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
    """A request has at most two leases. It will finish on `home`, and `donor` holds KV that `home` lacks.

    A donor is the home that it had before a crash or a drain, a lease on a prefill replica that computes its prompt,
    or one on another host that lends a cached prefix.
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
    lacks_pixels: bool = False  # They have gone with its front end.
    releasing: bool = False  # Its leases are to end: it has ended, or starts again from its tokens.
    gives_way: bool = False  # That is why it is releasing.
    blocks_owed: int = 0  # It gives way again only once it has so many full blocks: one more than it had then.
    charged: int = 0  # the position up to which its tenant has paid, or need not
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
    charges: list[Charge] = field(default_factory=list)  # for those deaths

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
        """Once it has output."""
        if self.tokens[-1] in self.job.end_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.max_len else None

    @property
    def may_be_poison(self) -> bool:
        """Then it goes on even if it is deserted: only its conviction refunds the restarts that it caused."""
        return self.strikes > 0 and not (self.has_output or self.lacks_pixels)

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.job.prompt)
