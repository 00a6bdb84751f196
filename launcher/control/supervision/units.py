"""The supervisor's records. A unit starts and stops as one: a replica's ranks, or a cache manager."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from ipc.codec import message
from ipc.messages import Listening, Loaded, Manage, Pools, Usage
from launcher.control.supervision.budget import RestartBudget
from launcher.planning.plan import Place, ReplicaPlan
from launcher.protocol.names import worker_name

KILL_DEADLINE_S = 10.0


class Processes(Protocol):
    def start_replica(self, plan: ReplicaPlan) -> None: ...
    def start_manager(self, name: str, node: str) -> None: ...
    def send(self, name: str, message: object) -> None: ...
    def kill(self, name: str) -> None: ...


class Phase(Enum):
    DOWN = auto()  # No process; it starts at `due`.
    LOADING = auto()
    OPENING = auto()  # Its pools have been asked for.
    ATTACHING = auto()
    PROBING = auto()  # It must finish a probe before it gets requests.
    READY = auto()
    DRAINING = auto()  # Its requests are moving away.
    STOPPING = auto()  # Killed, but not yet reaped.
    GIVEN_UP = auto()


STARTING = (Phase.LOADING, Phase.OPENING, Phase.ATTACHING, Phase.PROBING)


@message
class Death:
    """A process has ended, or has been killed as hung and has yet to end."""

    name: str
    cause: str  # such as "was killed by SIGKILL"
    last_lines: list[str] = field(default_factory=list)
    suspect: int = 0  # see `Pulse.suspect`
    reaped: bool = True
    drops_graphs: bool = False  # It could not capture them, and its host starts workers without them from now on.


@dataclass(frozen=True)
class Exit:
    cause: str
    at: float


@dataclass(frozen=True)
class Closing:
    """A replica's pools, which a cache manager has yet to let go of."""

    replica: str
    places: frozenset[Place]
    due: float


@dataclass(eq=False, kw_only=True)
class Unit:
    name: str
    role: str
    node: str
    budget: RestartBudget
    phase: Phase = Phase.DOWN
    due: float = 0.0  # when the phase's wait ends
    alive: set[str] = field(default_factory=set)  # its processes that have not been reaped
    starts: int = 0
    serving_since: float | None = None  # of this incarnation
    failure: str | None = None  # why this incarnation is stopping, if it was not asked to


@dataclass(eq=False, kw_only=True)
class Manager(Unit):
    task: Manage | None = None
    listening: Listening = field(default_factory=lambda: Listening(""))
    usage: Usage = field(default_factory=lambda: Usage([], None))
    pools: dict[str, Pools] = field(default_factory=dict)
    asked_at: list[float] = field(default_factory=list)  # of each `OpenPools` that it has not answered
    closing: list[Closing] = field(default_factory=list)
    stuck_since: float = 0.0  # if its usage has stuck copies

    def describe(self, process: str) -> str:
        return f"the cache manager of the {self.role} role"


@dataclass(eq=False, kw_only=True)
class Replica(Unit):
    manager: Manager
    plan: ReplicaPlan  # as it was last started
    wanted: ReplicaPlan | None  # None once it is to leave
    stale: bool = False  # It is to be replaced when its turn comes.
    loaded: dict[str, Loaded] = field(default_factory=dict)
    attempt: int = 0  # of its latest `OpenPools`
    attached: set[str] = field(default_factory=set)
    suspect: int = 0
    probe: int = 0  # the lease of its probe, while it has one

    @property
    def workers(self) -> list[str]:
        return [worker_name(self.name, rank) for rank in range(len(self.plan.devices))]

    def describe(self, process: str) -> str:
        rank = self.workers.index(process)
        return f"worker {process} (rank {rank} on {self.plan.devices[rank]})"
