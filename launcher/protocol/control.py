"""What the controller and the launchers say to each other, and the changes that an operator asks for."""

from dataclasses import field

from ipc.codec import message
from ipc.messages import Loaded, PeerSettings
from launcher.devices.cards import Card
from launcher.devices.inventory import Inventory
from launcher.planning.plan import ReplicaPlan
from launcher.protocol.events import Json
from launcher.protocol.models import FIRST_MODEL, ModelSpec, UpdateStatus

KILL_DEADLINE_S = 10.0

# From the first launcher


@message
class Record:
    """All that a controller cannot rebuild. It sends each version to the first launcher, and every host gets a copy."""

    version: int
    now: float
    nodes: list[str]
    workers: int  # that are wanted
    data: bytes  # see `launcher.control.record`


@message
class HostJoined:
    node: str
    launcher: str  # the random id of its launcher's process
    inventory: Inventory
    role: str | None = None  # the only one that it takes
    workers: int = 0  # that it would like to run, if it joins late; 0 for one replica
    peers: PeerSettings | None = None  # None in a cluster of one host
    first_host_address: str = ""  # at which it reached the first host
    name: str = ""  # of the first host, whose node is empty


@message
class Govern:
    """A controller's task. The first controller and a replacement get the same, but for the record."""

    epoch: int  # No two controllers of a cluster have the same.
    now: float
    config: Json
    model: ModelSpec  # that the flags describe. The record may name another.
    hosts: list[HostJoined]
    record: Record | None = None
    suspect: int = 0  # see `Recall`
    # The first plan uses this many hosts. Any others count as late, however soon they came.
    hosts_awaited: int | None = None


@message
class Tick:
    """The controller's only clock. It arrives in order with other messages, so a stall makes no deadline pass early."""

    now: float


@message
class HostLeaving:
    node: str


@message
class HostLost:
    node: str
    cause: str


# To the first launcher


@message
class Health:
    """Sent whenever it changes."""

    has_served: bool
    is_recovering: bool  # The controller is waiting under short deadlines, and needs more frequent ticks.
    unready: str | None  # why no new request can be served
    model: ModelSpec  # that new requests are for
    max_model_len: int
    update: UpdateStatus | None = None  # the latest
    fatal: str | None = None  # why the cluster cannot go on
    is_refusal: bool = False  # `fatal` comes from the cluster's settings, and not from a failure.


@message
class Vacated:
    """A host that wanted to leave has nothing left on it."""

    node: str


@message
class Expel:
    """Drop this host from the cluster."""

    node: str
    cause: str
    is_malformed: bool = False


# To a host's launcher


@message
class TakeCensus:
    epoch: int
    suspect: int = 0  # see `Recall`


@message
class StartReplica:
    plan: ReplicaPlan
    start: int  # It names this start of these processes, and is never used again.
    model: int = FIRST_MODEL


@message
class StartManager:
    name: str
    start: int


@message
class Kill:
    name: str


# From a host's launcher


@message
class Death:
    """A process has ended, or has been killed as hung and has yet to end."""

    name: str
    cause: str  # in words for the log, such as "was killed by SIGKILL". No decision reads them.
    last_lines: list[str] = field(default_factory=list)
    suspect: int = 0  # see `Pulse.suspect`
    reaped: bool = True
    is_hang: bool = False
    signal: int = 0  # that ended it, unless it hung
    exception: str = ""  # the name of the class of one that ended it
    drops_graphs: bool = False  # It could not capture them, and its host starts workers without them from now on.


@message
class FreeMemory:
    host_bytes: int
    cards: list[Card] = field(default_factory=list)


@message
class ProcessState:
    """The latest start of a worker or a cache manager, with what it has said that it will not say again."""

    name: str
    start: int
    loaded: Loaded | None = None
    is_attached: bool = False
    death: Death | None = None

    @property
    def is_alive(self) -> bool:
        return not (self.death and self.death.reaped)


@message
class Census:
    """The answer to `TakeCensus`. All that came from the host's workers and cache managers before is out of date."""

    epoch: int
    processes: list[ProcessState]
    front_ends: list[str]
    memory: FreeMemory
    models: list[int] = field(default_factory=lambda: [FIRST_MODEL])  # that it has


@message
class FrontEndGone:
    name: str


# From a front end. It sends them again to a new controller, until one has given an `Answer`.


@message
class Restart:
    id: int
    name: str | None


@message
class Scale:
    id: int
    counts: dict[str, int]  # by role


@message
class Drain:
    id: int
    name: str


@message
class Undrain:
    id: int
    name: str


ChangeRequest = Restart | Scale | Drain | Undrain
