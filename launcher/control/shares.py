"""The queue, and who holds the slots: each tenant's share of the cluster, and each request's part in that."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from launcher.control.journal import Journal


class Filing(NamedTuple):
    """A request's place among its tenant's. No two have the same turn."""

    priority: int
    slots: int
    turn: int
    request: "Request"


@dataclass(eq=False)
class Share:
    """A tenant, while it has open requests."""

    name: str
    weight: float
    service: float = 0.0  # the tokens that it has been served, over its weight
    requests: int = 0  # that are open
    jobs: int = 0  # likewise
    slots: int = 0
    has_run: bool = False
    waiting: list[Filing] = field(default_factory=list)  # the requests with queued jobs, the next to be served first
    holding: list[Filing] = field(default_factory=list)  # those with slots, the next to give way last


@dataclass(eq=False)
class Request:
    id: int  # in order of arrival at this controller
    share: Share
    priority: int
    turn: int
    jobs: dict["Journal", None] = field(default_factory=dict)  # that are open
    queued: list["Journal"] = field(default_factory=list)  # oldest first
    seated: dict["Journal", None] = field(default_factory=dict)  # those that hold a slot, in the order that they got it
    has_begun: bool = False  # A worker has had one of its jobs.

    @property
    def filing(self) -> Filing:
        return Filing(self.priority, len(self.seated), self.turn, self)


@dataclass(eq=False)
class Queue:
    """Its length is the number of jobs that wait for a slot on the model that is served."""

    shares: dict[str, Share] = field(default_factory=dict)
    waiting: dict[Share, None] = field(default_factory=dict)  # those with queued jobs
    length: int = 0
    requests: int = 0  # that are open
    level: float = 0.0  # the floor of every tenant's service: see `Fairness._raise_level`. It never falls.
    has_changed: bool = False  # since `find_exchange` last found that no job must give way
    deadlines: dict[Request, float | None] = field(default_factory=dict)  # under --max-waiting-time, oldest first

    def __len__(self) -> int:
        return self.length
