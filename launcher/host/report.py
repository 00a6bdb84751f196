"""Reads what a host tells the monitor of its processes and cards."""

import os
import threading
import time
from collections.abc import Collection

from launcher.devices.cards import Card, read_cards
from launcher.devices.inventory import Inventory
from launcher.host.process import Process
from launcher.host.vitals import Sampler
from launcher.protocol.hosts import HostReport, ProcessReport, ServiceReport, Vitals

_VITALS_INTERVAL_S = 0.9
_CARDS_INTERVAL_S = 2.0


class Reporter:
    """Never waits: what is costly to read is as of an earlier call."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._sampler = Sampler()
        self._vitals: dict[int, Vitals] = {}
        self.cards: list[Card] = []
        self._vitals_due = self._cards_due = 0.0

    def report(self, processes: Collection[Process], services: list[ServiceReport], is_drained: bool) -> HostReport:
        now = time.monotonic()
        if now >= self._vitals_due:
            self._vitals_due = now + _VITALS_INTERVAL_S
            self._vitals = self._sampler.latest([os.getpid(), *(process.pid for process in processes)])
        if now >= self._cards_due:
            self._cards_due = float("inf")
            threading.Thread(target=self._read_cards, name="cards", daemon=True).start()
        described = [self._describe(process, now) for process in processes]
        return HostReport(described, self.cards, services, self._vitals.get(os.getpid(), Vitals()), is_drained)

    def _describe(self, process: Process, now: float) -> ProcessReport:
        times = now - process.started_at, now - process.progressed_at
        vitals = self._vitals.get(process.pid, Vitals())
        return ProcessReport(process.name, process.module, process.pid, process.backlog is None, *times, vitals)

    def _read_cards(self) -> None:
        try:
            self.cards = read_cards(self._inventory)
        finally:
            self._cards_due = time.monotonic() + _CARDS_INTERVAL_S
