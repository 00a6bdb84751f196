"""All that the controller knows of each replica and cache manager. A unit is what starts and stops as one."""

from dataclasses import dataclass, field
from enum import Enum, auto

from ipc.codec import message
from ipc.leases import HeldLease
from ipc.messages import Listening, Loaded, Manage, Pools, Usage
from launcher.control.budget import RestartBudget
from launcher.control.journal import Lease
from launcher.planning.plan import ReplicaPlan, worker_name
from launcher.protocol.mail import Address
from launcher.protocol.models import FIRST_MODEL


class Phase(Enum):
    DOWN = auto()  # No process; it starts at `due`.
    LOADING = auto()
    OPENING = auto()  # Its pools have been asked for.
    ATTACHING = auto()
    SURVEYING = auto()  # It is letting go of whatever an earlier controller placed on it.
    PROBING = auto()  # It must finish a probe before it gets requests.
    READY = auto()
    DRAINING = auto()  # Its requests are moving away.
    STOPPING = auto()  # Killed, but not yet reaped.
    GIVEN_UP = auto()


STARTING = (Phase.LOADING, Phase.OPENING, Phase.ATTACHING, Phase.SURVEYING, Phase.PROBING)
AT_REST = (Phase.DOWN, Phase.GIVEN_UP)


@message
class Exit:
    cause: str
    at: float


@message
class Closing:
    """A replica's pools, which a cache manager has yet to let go of."""

    plan: ReplicaPlan
    due: float


@dataclass(eq=False)
class Orphan:
    """A lease that an earlier controller opened."""

    held: HeldLease
    computed: int = 0  # by its worker's account
    is_preempted: bool = False


@dataclass(eq=False, kw_only=True)
class Unit:
    name: str
    role: str
    node: str
    budget: RestartBudget
    model: int = FIRST_MODEL
    phase: Phase = Phase.DOWN
    due: float = 0.0  # when the phase's wait ends
    alive: set[str] = field(default_factory=set)  # its processes that have not been reaped
    start: int = 0  # see `StartReplica`
    starts: int = 0
    is_surveyed: bool = False  # This start has answered this controller's `Survey`. What it said before is stale.
    serving_since: float | None = None  # of this start
    failure: str | None = None  # why this start is stopping, if it was not asked to


@dataclass(eq=False, kw_only=True)
class Manager(Unit):
    task: Manage | None = None
    is_listening: bool = False  # This start has been ready, under this controller or an earlier one.
    listening: Listening = field(default_factory=lambda: Listening(0, ""))
    usage: Usage = field(default_factory=lambda: Usage([], None))
    pools: dict[str, Pools] = field(default_factory=dict)
    kept_pools: set[str] = field(default_factory=set)  # the replicas whose pools it had when it was surveyed
    asked_at: list[float] = field(default_factory=list)  # of each `OpenPools` that it has not answered
    closing: list[Closing] = field(default_factory=list)
    stuck_since: float = 0.0  # if its usage has stuck copies

    @property
    def address(self) -> Address:
        return Address(self.node, self.name)

    @property
    def owes_survey(self) -> bool:
        """Whether it may have leases that this controller does not know of."""
        return self.is_listening and not self.is_surveyed

    @property
    def processes(self) -> list[str]:
        return [self.name]

    def describe(self, process: str) -> str:
        return f"the cache manager of the {self.role} role"


@dataclass(eq=False, kw_only=True)
class Replica(Unit):
    # Its processes
    manager: Manager
    plan: ReplicaPlan  # as it was last started
    wanted: ReplicaPlan | None  # None once it is to leave
    wanted_model: int = FIRST_MODEL
    stale: bool = False  # It is to be restarted when its turn comes.
    loaded: dict[str, Loaded] = field(default_factory=dict)
    attached: set[str] = field(default_factory=set)
    suspect: int = 0  # the lease that had the step to itself when a rank died: see `Pulse.suspect`
    probe: int = 0  # the lease of its probe, while it has one
    has_computed: bool = False  # for any request, since it last started
    doubted: bool = False  # It must pass a probe: it has a new model, or a failure may have been its fault.
    # Its requests
    takes_requests: bool = False
    last_lease: int = 0
    leases: dict[int, Lease] = field(default_factory=dict)
    abandoned: list[int] = field(default_factory=list)  # leases whose worker SIGKILL has not ended
    orphans: dict[int, Orphan] = field(default_factory=dict)
    writes_orphans: bool = False  # Its workers served an earlier controller, and have not let go since.
    keys: set[bytes] = field(default_factory=set)  # a hint of what its pool holds

    @property
    def processes(self) -> list[str]:
        return [worker_name(self.name, rank) for rank in range(len(self.plan.devices))]

    @property
    def leader(self) -> Address:
        return Address(self.node, worker_name(self.name, 0))

    @property
    def running(self) -> int:
        return sum(1 for lease in self.leases.values() if lease.has_writer)

    @property
    def waiting(self) -> int:
        """Requests that will finish here, and wait for blocks or for their prompt's KV."""
        return sum(1 for lease in self.leases.values() if lease.journal.home is lease and not lease.has_writer)

    def describe(self, process: str) -> str:
        rank = self.processes.index(process)
        return f"worker {process} (rank {rank} on {self.plan.devices[rank]})"
