"""One stay of this host in a cluster. It runs the `Host` that a launcher runs, and relays between the two."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from ipc.messages import Loaded
from ipc.version import VERSION
from launcher.control.supervision.units import Death
from launcher.devices.machine import free_memory
from launcher.host.clock import Clock
from launcher.host.host import Host, Listener
from launcher.host.links.uplink import Uplink
from launcher.planning.plan import ReplicaPlan
from launcher.protocol import hosts as messages
from launcher.protocol.hosts import Dismiss, Join, Kill, Leave, Offer, Printed, Relayed, StartManager, Status, Welcome

log = logging.getLogger(__name__)
_WELCOME_S = 10.0
WRONG_TOKEN = Dismiss(messages.RETRY, "it closed the connection during the handshake")

Prepare = Callable[[Welcome, Listener], Awaitable[tuple[Host, Offer]]]


class Session:
    def __init__(self, launcher_ip: str, port: int, secret: bytes) -> None:
        self._uplink = Uplink(launcher_ip, port, secret, self._obey)
        self._clock = Clock()
        self.host: Host | None = None  # once it has offered itself
        self._welcome: Welcome | None = None
        self._end: Dismiss | None = None
        self._leave_by: float | None = None
        self._status_due = 0.0
        self._has_joined = False

    async def run(self, prepare: Prepare) -> Dismiss:
        """Returns why it ended, once all its processes have."""
        try:
            self._uplink.send(Join(VERSION))
            while not (self._welcome or self._check_end(_WELCOME_S)):
                self._uplink.silent_s += await self._clock.tick(0.02)
            if self._welcome:
                self.host, offer = await prepare(self._welcome, self)
                self._uplink.send(offer)
                await self._serve(self.host, self._welcome.config["host_timeout"])
        finally:
            if self.host:
                await self.host.close(flush=bool(self._end and self._end.then == messages.STOP))
            self._uplink.close()
        assert self._end
        return self._end

    def leave(self, *, at_once: bool) -> None:
        assert self._welcome
        self._uplink.send(Leave())
        self._leave_by = self._clock.now + (0 if at_once else self._welcome.config["drain_timeout"])

    async def _serve(self, host: Host, timeout_s: float) -> None:
        while not self._check_end(timeout_s):
            if self._clock.now >= self._status_due:
                self._send_status()
            elapsed_s = await self._clock.tick()
            self._uplink.silent_s += elapsed_s
            host.tick(elapsed_s)

    def _check_end(self, timeout_s: float) -> Dismiss | None:
        uplink = self._uplink
        if self._end:
            pass
        elif uplink.is_broken and uplink.has_connected and not uplink.has_shaken_hands:
            self._end = WRONG_TOKEN
        elif uplink.is_broken:
            self._end = Dismiss(messages.RETRY, "the connection closed")
        elif uplink.silent_s > timeout_s:
            self._end = Dismiss(messages.RETRY, f"it was silent for {timeout_s:g} s")
        elif self._leave_by is not None and self._clock.now > self._leave_by:
            self._end = Dismiss(messages.STOP, "the time to move its requests away is over")
        return self._end

    # From the launcher

    def _obey(self, message: Any) -> None:
        host = None if self._end else self.host
        if host and not self._has_joined and not isinstance(message, Dismiss):
            self._has_joined = True
            log.info("joined the cluster")
        match message:
            case Welcome():
                self._welcome = message
            case Dismiss():
                self._end = self._end or message
            case Relayed() if host:
                host.send(message.name, message.message)
            case ReplicaPlan() if host:
                log.info("starting %s on %s", message.name, ", ".join(message.devices))
                host.start_replica(message)
                self._send_status()
            case StartManager() if host:
                host.start_manager(message.name)
                self._send_status()
            case Kill() if host:
                host.kill(message.name)

    # From this host's processes

    def on_message(self, name: str, message: Any) -> None:
        if isinstance(message, Loaded):
            self._send_status()  # Pools are sized from the memory that is free now.
        self._uplink.send(Relayed(name, message))

    def on_death(self, death: Death) -> None:
        if not self._end:
            self._send_status()
            self._uplink.send(death)

    def on_line(self, name: str, text: str) -> None:
        log.info("%s", text, extra={"source": name})
        self._uplink.send(Printed(name, text))

    def _send_status(self) -> None:
        assert self.host
        self._status_due = self._clock.now + messages.BEAT_S
        self._uplink.send(Status(self.host.report(), free_memory()))
