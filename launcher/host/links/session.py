"""One connection of a joined host to the first launcher, from `Join` until it ends."""

from collections.abc import Callable
from typing import Any

from ipc.version import VERSION
from launcher.host.clock import TICK_S, Clock
from launcher.host.links.uplink import Uplink
from launcher.protocol.hosts import RETRY, Dismiss, Join, Mail, Welcome
from launcher.protocol.outbox import Outbox

_WELCOME_S = 10.0
_LOOK_S = 0.02
WRONG_TOKEN = Dismiss(RETRY, "it closed the connection during the handshake")


class Session:
    def __init__(self, first_host_ip: str, port: int, secret: bytes, obey: Callable[["Session", Any], None]) -> None:
        self._uplink, self._obey = Uplink(first_host_ip, port, secret, self._receive), obey
        self.outbox = Outbox(lambda envelopes: self._uplink.send(Mail(envelopes)))
        self.welcome: Welcome | None = None
        self.end: Dismiss | None = None
        self._clock = Clock()

    async def greet(self) -> Welcome | None:
        """None if it has ended instead."""
        self.send(Join(VERSION))
        while not (self.welcome or self.check_end(_WELCOME_S)):
            await self._pass_time(_LOOK_S)
        return self.welcome

    async def await_end(self, timeout_s: float) -> Dismiss:
        while not (end := self.check_end(timeout_s)):
            await self._pass_time(TICK_S)
        return end

    def send(self, message: object) -> None:
        self.outbox.flush()
        self._uplink.send(message)

    def close(self) -> None:
        self._uplink.close()

    def check_end(self, timeout_s: float) -> Dismiss | None:
        uplink = self._uplink
        if self.end:
            pass
        elif uplink.is_broken and uplink.has_connected and not uplink.has_shaken_hands:
            self.end = WRONG_TOKEN
        elif uplink.is_broken:
            self.end = Dismiss(RETRY, "the connection closed")
        elif uplink.silent_s > timeout_s:
            self.end = Dismiss(RETRY, f"it was silent for {timeout_s:g} s")
        return self.end

    async def _pass_time(self, seconds: float) -> None:
        elapsed_s = await self._clock.tick(seconds)  # A message may end the silence meanwhile.
        self._uplink.silent_s += elapsed_s

    def _receive(self, message: Any) -> None:
        if self.end:
            return
        if isinstance(message, Welcome):
            self.welcome = message
        elif isinstance(message, Dismiss):
            self.end = message
        else:
            self._obey(self, message)
