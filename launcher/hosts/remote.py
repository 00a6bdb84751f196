"""Another host, as the launcher sees it: the same calls as a `Host`, sent to its agent."""

from collections.abc import Callable

from ipc.messages import PeerSettings
from launcher.hosts.addresses import for_role
from launcher.hosts.messages import Kill, Offer, Relayed, StartManager, Status
from launcher.plan import ReplicaPlan
from launcher.supervision.report import HostReport


class RemoteHost:
    def __init__(self, node: str, offer: Offer, tell: Callable[[object], None]) -> None:
        self.node, self.offer, self.tell = node, offer, tell
        self.name, self.address = node, offer.peers.host
        self.status = Status(HostReport([], []), 0)
        self.silent_s = 0.0
        self.is_leaving = False
        self.is_unreachable = False  # A send has found its connection closed.

    def start_replica(self, plan: ReplicaPlan) -> None:
        self.tell(plan)

    def start_manager(self, name: str) -> None:
        self.tell(StartManager(name))

    def send(self, name: str, message: object) -> None:
        self.tell(Relayed(name, message))

    def kill(self, name: str) -> None:
        self.tell(Kill(name))

    def report(self) -> HostReport:
        return self.status.report

    def free_bytes(self) -> int:
        return self.status.free_bytes

    def peers(self, role: str) -> PeerSettings:
        return for_role(self.offer.peers, role)
