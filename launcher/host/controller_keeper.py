"""Keeps a controller running on the first host, and holds the record that the next controller starts from."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from ipc.codec import decode, encode
from launcher.host.processes import Processes
from launcher.host.services import Service
from launcher.planning.plan import OWN_NODE
from launcher.protocol.control import Death, Govern, Health, Record
from launcher.protocol.mail import Envelope
from launcher.protocol.names import CONTROLLER, CONTROLLER_MODULE, FIRST_LAUNCHER
from launcher.protocol.outbox import Outbox


class ControllerKeeper:
    def __init__(
        self,
        processes: Processes,
        *,
        make_task: Callable[[], Govern],
        on_start: Callable[[], None],
        deliver: Callable[[Envelope], None],
        hear: Callable[[object], None],
    ) -> None:
        """`deliver` takes its mail for other processes, and `hear` its messages to this one."""
        self._make_task, self._on_start, self._deliver, self._hear = make_task, on_start, deliver, hear
        self.service = Service(
            CONTROLLER,
            CONTROLLER_MODULE,
            processes,
            node=OWN_NODE,
            on_start=self._govern,
            on_envelope=self._on_envelope,
            on_end=self._on_end,
            report=hear,
        )
        self.record: Record | None = None
        self.health: Health | None = None  # the last, of any controller
        self.failure: str | None = None  # why one ended before the cluster had served
        self.last_death: Death | None = None
        # It starts at random, so another first launcher's epochs almost surely differ.
        self._epoch = secrets.randbits(30)
        self._outbox = Outbox(self.service.send)

    def post(self, envelope: Envelope) -> None:
        """Mail is dropped while no controller runs, since the next controller asks for all that it needs."""
        if self.service.is_running:
            self._outbox.post(envelope)

    def tell(self, message: object) -> None:
        self.post(Envelope(OWN_NODE, FIRST_LAUNCHER, CONTROLLER, encode(message)))

    def _govern(self, service: Service) -> None:
        self._outbox.discard()  # It was meant for the last one.
        self._epoch += 1
        suspect = self.last_death.suspect if self.last_death else 0
        service.send(replace(self._make_task(), epoch=self._epoch, record=self.record, suspect=suspect))
        self._on_start()

    def _on_envelope(self, service: Service, envelope: Envelope) -> None:
        if envelope.receiver != FIRST_LAUNCHER:
            self._deliver(envelope)
            return
        message = decode(envelope.data)
        if isinstance(message, Record):
            self.record = message
        elif isinstance(message, Health):
            self.health, service.is_ready = message, True
        self._hear(message)

    def _on_end(self, service: Service, death: Death) -> None:
        self.last_death = death
        has_served = self.health and self.health.has_served
        if not (has_served or death.signal or death.is_hang):  # It would fail again.
            self.failure = f"Start-up failed: the controller {death.cause}."
