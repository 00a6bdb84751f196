"""Decides when the first controller starts, and from which record.

A first launcher cannot know whether it replaces another. If it does, the hosts bring the record as they join again.
The first to come is proof that this launcher can be reached, and the others then have `--host-timeout` to notice the
loss of the last one, and follow.
"""

import logging

from launcher.host.clock import Clock
from launcher.host.controller_keeper import ControllerKeeper
from launcher.host.links.roster import Roster
from launcher.host.links.uplink import CONNECT_S
from launcher.planning.plan import OWN_NODE
from launcher.protocol.control import Record
from launcher.settings.config import Config

log = logging.getLogger(__name__)
_REJOIN_S = CONNECT_S + 1  # that a host may take to join, once it has noticed the loss of the last first launcher


class Assembly:
    def __init__(self, config: Config, clock: Clock, roster: Roster, controller: ControllerKeeper) -> None:
        self._config, self._clock, self._roster, self._controller = config, clock, roster, controller
        self.hosts_awaited = max(config.nnodes, 2 if config.device_ids == [] else 1)
        self.is_over = False
        self.failure: str | None = None
        self._began_at: float | None = None
        self._inherited: Record | None = None

    def begin(self) -> None:
        """The model is here, and hosts may join."""
        self._began_at = self._clock.now
        if self.hosts_awaited > 1:
            log.info("waiting for %d more host(s) to join", self.hosts_awaited - 1)
        self.tick()

    def consider(self, record: Record | None) -> None:
        """A host has joined with this copy of an earlier first launcher's record."""
        assert self._began_at is not None
        health = self._controller.health
        is_too_late = health and health.has_served and not self._hosts_may_return()
        if not record or is_too_late or (self._inherited and record.version <= self._inherited.version):
            return
        log.info("taking over the cluster that other hosts have kept running")
        self._controller.service.stop()
        self._controller.record = self._inherited = record
        self._clock.now = self._began_at = max(self._clock.now, record.now)  # The record's times must not lie ahead.
        self.is_over = False

    def tick(self) -> None:
        if self.is_over or self._began_at is None:
            return
        here = {OWN_NODE, *self._roster.hosts}
        if self._inherited:
            self.is_over = here.issuperset(self._inherited.nodes) or not self._hosts_may_return()
        else:
            self.is_over = len(here) >= self.hosts_awaited
        if self.is_over:
            self._controller.service.start()
        elif not self._inherited and self._clock.now > self._began_at + self._config.startup_timeout:
            self.failure = (
                f"Only {len(here)} of {self.hosts_awaited} hosts were here within --startup-timeout "
                f"({self._config.startup_timeout:g} s): start `paddock join` on the others, or lower --nnodes."
            )

    def _hosts_may_return(self) -> bool:
        assert self._began_at is not None
        return self._clock.now < self._began_at + self._config.host_timeout + _REJOIN_S
