"""Another host, as the launcher sees it: the same calls as a `Host`, sent to its agent."""

from dataclasses import replace

from ipc.curve import tcp_address
from ipc.messages import PeerSettings, RemotePools
from launcher.host.links.addresses import for_role
from launcher.host.links.gate import Gate
from launcher.host.report import HostReport
from launcher.planning.plan import ReplicaPlan
from launcher.protocol.hosts import Kill, Offer, Relayed, StartManager, Status


class RemoteHost:
    def __init__(self, node: str, offer: Offer, gate: Gate, connection: bytes) -> None:
        self.name, self.offer, self.address = node, offer, offer.peers.host
        self._gate, self.connection = gate, connection
        self.status = Status(HostReport([], []), 0)
        self.state = "up"  # or "leaving"
        self.silent_s = 0.0
        self.is_connected = True  # as of the last send

    def tell(self, message: object) -> None:
        self.is_connected &= self._gate.send(self.connection, message)

    def start_replica(self, plan: ReplicaPlan) -> None:
        self.tell(plan)

    def start_manager(self, name: str) -> None:
        self.tell(StartManager(name))

    def send(self, name: str, message: object) -> None:
        if isinstance(message, RemotePools):
            message = replace(message, peer_address=self._as_seen_there(message.peer_address))
        self.tell(Relayed(name, message))

    def kill(self, name: str) -> None:
        self.tell(Kill(name))

    def report(self) -> HostReport:
        return self.status.report

    def free_bytes(self) -> int:
        return self.status.free_bytes

    def peers(self, role: str) -> PeerSettings:
        return for_role(self.offer.peers, role)

    def _as_seen_there(self, address: str) -> str:
        """Only the launcher's host gives a wildcard as its address, and each agent knows where it reached that."""
        for wildcard in ("0.0.0.0", "::"):
            address = address.replace(tcp_address(wildcard, 0)[:-1], tcp_address(self.offer.launcher_address, 0)[:-1])
        return address
