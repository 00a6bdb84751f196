"""The controller's state: plain data, in one place. It changes only within `Controller.handle`."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ipc.codec import message
from ipc.kv import KVShape
from launcher.control.autoscale.memory import Learnt
from launcher.control.journal import Journal, Lease
from launcher.control.units import Exit, Manager, Phase, Replica
from launcher.planning.plan import HostSpec, ReplicaPlan, in_order
from launcher.protocol.control import FreeMemory, HostJoined, Restart, Scale
from launcher.protocol.mail import Address
from launcher.settings.rules import Resolved


@dataclass(eq=False)
class HostState:
    offer: HostJoined
    memory: FreeMemory = field(default_factory=lambda: FreeMemory(0))
    is_surveyed: bool = False  # Its processes are known, and all of them are wanted.
    is_member: bool = False  # Replicas may be placed on it.
    is_leaving: bool = False
    has_left: bool = False  # Only its front ends are still in the cluster, until their last requests end.
    has_strays: bool = False  # processes that the record does not name, by its last census
    strays_since: float | None = None
    predecessors_replicas: Counter[str] = field(default_factory=Counter)  # by role, if it replaces a first host

    @property
    def spec(self) -> HostSpec:
        return HostSpec(self.offer.inventory, self.offer.role)


@message
class Sizing:
    """What sizing the first pools has settled for the whole cluster."""

    max_model_len: int
    whole: KVShape | None = None
    model_identity: bytes = b""
    # What one more replica takes, by its cache manager's name: on the host, or on each of its cards.
    host_bytes: dict[str, int] = field(default_factory=dict)
    card_bytes: dict[str, int] = field(default_factory=dict)


@message
class Change:
    """A restart or a scaling whose end an operator waits for."""

    id: int
    replicas: list[str]  # that must start
    due: float


@dataclass(eq=False, kw_only=True)
class State:
    config: Resolved
    epoch: int
    now: float = 0.0
    last_id: int = 0

    # What is wanted
    counts: dict[str, int]  # of replicas, by role
    changes: dict[int, Change] = field(default_factory=dict)
    requests: list[Restart | Scale] = field(default_factory=list)  # for changes that have yet to begin
    askers: dict[int, Address] = field(default_factory=dict)  # of each change
    sizing: Sizing
    learnt: Learnt = field(default_factory=Learnt)  # by the autoscaler

    # What runs
    hosts: dict[str, HostState] = field(default_factory=dict)
    managers: dict[str, Manager] = field(default_factory=dict)
    replicas: dict[str, Replica] = field(default_factory=dict)
    exits: dict[str, Exit] = field(default_factory=dict)  # the last, by process name
    is_assembled: bool = False  # Every host that this controller began with has been surveyed.
    assembled_at: float = 0.0
    is_recovering: bool = True  # An earlier controller's leases are still being gathered, so nothing is placed.
    has_started: bool = False
    has_served: bool = False
    first_cause: str | None = None  # of a failure, since the cluster was last whole
    fatal: str | None = None  # why the cluster cannot go on
    is_refusal: bool = False  # That is the fault of its settings.

    # The requests
    front_ends: dict[Address, dict[int, Journal]] = field(default_factory=dict)  # each one's journals, by job id
    journals: dict[int, Journal] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)
    queue: list[Journal] = field(default_factory=list)  # those with no home, oldest first
    parked: dict[int, Journal] = field(default_factory=dict)  # those that wait to learn of their old leases
    awaited: set[Address] = field(default_factory=set)  # front ends that have yet to submit their jobs again

    # Since they were last reported, by subject and label
    tallies: dict[tuple[str, str], defaultdict[str, float]] = field(default_factory=dict)

    def new_id(self) -> int:
        """It carries the epoch, so nothing that an earlier controller named is taken for this one's."""
        self.last_id += 1
        return (self.epoch << 32) + self.last_id

    def tally(self, subject: str, label: str) -> defaultdict[str, float]:
        if (subject, label) not in self.tallies:
            self.tallies[subject, label] = defaultdict(int)
        return self.tallies[subject, label]

    def unit_of(self, process: str) -> Manager | Replica | None:
        return self.managers.get(process) or self.replicas.get(process.rpartition(".")[0])

    @property
    def units(self) -> list[Manager | Replica]:
        return [*self.managers.values(), *self.replicas.values()]

    @property
    def plans(self) -> list[ReplicaPlan]:
        """The replicas that are wanted."""
        return in_order(replica.wanted for replica in self.replicas.values() if replica.wanted)

    @property
    def members(self) -> dict[str, HostSpec]:
        return {node: host.spec for node, host in self.hosts.items() if host.is_member}

    @property
    def leaving(self) -> set[str]:
        return {node for node, host in self.hosts.items() if host.is_leaving}

    @property
    def placed(self) -> Counter[str]:
        """The wanted replicas on hosts that stay, by role."""
        wanted = (replica for replica in self.replicas.values() if replica.wanted)
        return Counter(replica.role for replica in wanted if self.hosts[replica.node].is_member)

    @property
    def missing(self) -> int:
        """Replicas that wait for a host."""
        return (Counter(self.counts) - self.placed).total() if self.has_started else 0

    @property
    def all_ready(self) -> bool:
        return bool(self.replicas) and all(unit.phase is Phase.READY for unit in self.units)

    @property
    def is_changing(self) -> bool:
        """Whether a replica has yet to start, be replaced or leave."""
        return any(
            replica.wanted is None or replica.stale or replica.phase not in (Phase.READY, Phase.GIVEN_UP)
            for replica in self.replicas.values()
        )
