"""The controller's state: plain data, in one place. It changes only within `Controller.handle`."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from ipc.codec import message
from ipc.kv import KVShape
from launcher.control.autoscale.memory import Learnt
from launcher.control.journal import Journal, Lease
from launcher.control.shares import Queue
from launcher.control.units import Exit, Manager, Phase, Replica
from launcher.planning.plan import HostSpec, ReplicaPlan, in_order
from launcher.protocol.control import ChangeRequest, FreeMemory, HostJoined
from launcher.protocol.jobs import Cancel, Submit
from launcher.protocol.mail import Address
from launcher.protocol.models import DONE, FAILED, FETCHING, FIRST_MODEL, ROLLING, KeepModels, ModelSpec
from launcher.protocol.names import on_node
from launcher.settings.rules import Resolved
from launcher.settings.updates import with_live_settings


@dataclass(eq=False)
class HostState:
    offer: HostJoined
    memory: FreeMemory = field(default_factory=lambda: FreeMemory(0))
    is_surveyed: bool = False  # Its census has come, and the record names every process that it runs.
    is_member: bool = False  # Replicas may be placed on it.
    is_leaving: bool = False
    has_left: bool = False  # Only its front ends are still in the cluster, until their last requests end.
    has_strays: bool = False  # processes that the record does not name, by its last census
    strays_since: float | None = None
    predecessors_replicas: Counter[str] = field(default_factory=Counter)  # by role, if it replaces a first host
    models: set[int] = field(default_factory=set)  # the numbers of those that it has fetched
    told_to_keep: KeepModels | None = None


@message
class Sizing:
    """What was settled when a model's first pools were sized. It holds for all its later pools too."""

    max_model_len: int
    is_final: bool = False  # A replica has served, so clients rely on the length.
    whole: KVShape | None = None
    model_identity: bytes = b""
    # What one more replica takes, by its cache manager's name: on the host, or on each of its cards.
    host_bytes: dict[str, int] = field(default_factory=dict)
    card_bytes: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class ModelState:
    spec: ModelSpec
    config: Resolved  # the cluster's, with this model's settings
    sizing: Sizing

    @classmethod
    def of(cls, spec: ModelSpec, cluster: Resolved) -> "ModelState":
        draft = spec.worker.speculation.draft if spec.worker.speculation else None
        found = {"may_shorten": spec.may_shorten, "draft": draft}
        config = with_live_settings(cluster, spec.settings).model_copy(update=found)
        return cls(spec, config, Sizing(spec.worker.max_model_len))


@message
class Update:
    name: str  # of the new model
    old: int
    new: int
    state: str  # see `UpdateStatus`
    due: float  # for its next step
    # The replicas that were given up before the update began. If they fail again, the update is not at fault.
    given_up: list[str]
    error: str | None = None


@message
class Change:
    """A restart, a scaling or a drain whose end an operator waits for."""

    id: int
    replicas: list[str]  # that must start
    due: float


@dataclass(eq=False, kw_only=True)
class State:
    config: Resolved  # Read the settings that an update can change from `ModelState.config` instead.
    epoch: int
    now: float = 0.0
    last_id: int = 0

    # What is wanted
    counts: dict[str, int]  # of replicas, by role
    changes: dict[int, Change] = field(default_factory=dict)
    requests: list[ChangeRequest] = field(default_factory=list)  # for changes that have yet to begin
    askers: dict[int, Address] = field(default_factory=dict)  # of each change
    models: dict[int, ModelState]  # by number
    serving: int = FIRST_MODEL  # the one that new requests are for
    update: Update | None = None  # the latest
    drained: dict[str, str] = field(default_factory=dict)  # by device, the name that it was drained under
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
    is_refusal: bool = False  # `fatal` comes from the cluster's settings, and not from a failure.

    # The requests
    front_ends: dict[Address, dict[int, Journal]] = field(default_factory=dict)  # each one's journals, by job id
    journals: dict[int, Journal] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)
    queue: Queue = field(default_factory=Queue)
    finishing: dict[Journal, None] = field(default_factory=dict)  # the jobs of an outgoing model that wait for a slot
    parked: dict[int, Journal] = field(default_factory=dict)  # the jobs that `Intake.unpark` has yet to start
    awaited: set[Address] = field(default_factory=set)  # front ends that have yet to submit their jobs again
    # Messages that are held back until the awaited front ends have answered: see `Intake._cannot_judge`.
    undecided: list[tuple[Address, Submit | Cancel]] = field(default_factory=list)

    # Counts for the metrics since they were last reported, by subject and label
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
        """The hosts that may get replicas, each without its drained devices."""
        members = {}
        for node, host in self.hosts.items():
            inventory = host.offer.inventory
            devices = [device for device in inventory.devices if on_node(device, node) not in self.drained]
            if host.is_member:
                members[node] = HostSpec(replace(inventory, devices=devices), host.offer.role)
        return members

    @property
    def is_updating(self) -> bool:
        return bool(self.update and self.update.state not in (DONE, FAILED))

    @property
    def next_model(self) -> int:
        """The model for a replica that is added now."""
        if not (self.update and self.is_updating):
            return self.serving
        return self.update.new if self.update.state == ROLLING else self.update.old

    def fail_update(self, cause: str) -> None:
        """Have the rollout roll back. Only the first cause is kept."""
        if self.update and self.update.state in (FETCHING, ROLLING) and not self.update.error:
            self.update = replace(self.update, error=f"{cause.rstrip('.')}.")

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
            replica.wanted is None
            or replica.stale
            or replica.phase not in (Phase.READY, Phase.GIVEN_UP)
            or (replica.model != replica.wanted_model and not replica.alive)
            for replica in self.replicas.values()
        )
