"""What the controller's decisions ask of the world. Each is a message, and its loop sends them."""

import logging
from collections import defaultdict
from typing import NamedTuple

from launcher.control.journal import Journal
from launcher.planning.plan import OWN_NODE
from launcher.protocol.events import Event, LogLine
from launcher.protocol.jobs import JobEvent, Tokens
from launcher.protocol.mail import Address
from launcher.protocol.names import FIRST_LAUNCHER, LAUNCHER

_FIRST_LAUNCHER = Address(OWN_NODE, FIRST_LAUNCHER)


class Effect(NamedTuple):
    to: Address
    message: object  # A front end gets a list of them.


class Effects:
    def __init__(self) -> None:
        self._reports: list[Effect] = []
        self._for_front_ends: defaultdict[Address, list[object]] = defaultdict(list)
        self._orders: list[Effect] = []

    @property
    def count(self) -> int:
        return len(self._reports) + len(self._for_front_ends) + len(self._orders)

    def take(self) -> list[Effect]:
        """In the order that they must be sent: reports, then what is for front ends, then orders.

        So the record leaves before the orders that follow from it, and a token before its `Advance` and its `Ack`.
        """
        effects = [*self._reports, *map(Effect._make, self._for_front_ends.items()), *self._orders]
        self._reports, self._orders = [], []
        self._for_front_ends.clear()
        return effects

    def send(self, to: Address, message: object) -> None:
        self._orders.append(Effect(to, message))

    def tell_host(self, node: str, message: object) -> None:
        self.send(Address(node, LAUNCHER), message)

    def tell_front_end(self, front_end: Address, message: object) -> None:
        self._for_front_ends[front_end].append(message)

    def tell_job(self, journal: Journal, event: object) -> None:
        self.tell_front_end(journal.front_end, JobEvent(journal.job_id, event, len(journal.tokens) - 1))

    def tell_token(self, journal: Journal, replica: str, position: int, token: int) -> None:
        waiting = self._for_front_ends[journal.front_end]
        if not (waiting and isinstance(last := waiting[-1], Tokens) and last.replica is replica):
            waiting.append(last := Tokens(replica))
        last.plain.extend((journal.job_id, position, token))

    def report(self, message: object) -> None:
        """Send a message to the first launcher."""
        self._reports.append(Effect(_FIRST_LAUNCHER, message))

    def note(self, kind: str, subject: str, text: str, level: int = logging.INFO, details: str = "") -> None:
        """Report an event, which the status shows and the log keeps."""
        self.report(Event(kind, subject, text, level, details))

    def log(self, text: str, level: int = logging.INFO) -> None:
        self.report(LogLine(text, level))
