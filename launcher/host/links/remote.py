"""A joined host, as the first launcher sees it."""

from launcher.host.links.gate import Gate
from launcher.monitor.processes import HostView
from launcher.protocol.control import HostJoined, Record
from launcher.protocol.front_ends import Standing
from launcher.protocol.hosts import HostReport, Mail, Offer, Vitals
from launcher.protocol.outbox import Outbox


class RemoteHost:
    def __init__(self, node: str, offer: Offer, gate: Gate, connection: bytes) -> None:
        self.node, self._gate, self.connection = node, gate, connection
        self.serves_clients, self.address = offer.serves_clients, offer.peers.host
        self.offer = HostJoined(
            node, offer.launcher, offer.inventory, offer.role, offer.workers, offer.peers, offer.first_host_address
        )
        self.outbox = Outbox(lambda envelopes: self._send(Mail(envelopes)))
        self.report = HostReport([], [], [], Vitals())
        self.is_leaving = self.is_vacated = False
        self.silent_s = 0.0
        self.is_connected = True  # as of the last send
        self._record: Record | None = None
        self._standing: Standing | None = None

    @property
    def is_drained(self) -> bool:
        return self.report.is_drained or not self.serves_clients

    def tell(self, message: object) -> None:
        self.outbox.flush()
        self._send(message)

    def share_record(self, record: Record | None) -> None:
        if record and record is not self._record:
            self._record = record
            self.tell(record)

    def share_standing(self, standing: Standing) -> None:
        if standing != self._standing:
            self._standing = standing
            self.tell(standing)

    def describe(self) -> HostView:
        return HostView(self.node, self.node, self.address, "leaving" if self.is_leaving else "up", self.report)

    def _send(self, message: object) -> None:
        if not self._gate.send(self.connection, message):
            self.is_connected = False
