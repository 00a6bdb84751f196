"""`paddock join`: offers this host's devices to the first launcher, again and again until it is told to stop."""

import asyncio
import logging
import os
import secrets
import signal
from dataclasses import replace

from ipc.curve import stretch
from ipc.errors import Refused
from launcher.host.certificate import read_certificate
from launcher.host.clock import Clock
from launcher.host.hangup import Hangups
from launcher.host.joining import Joining, prepare
from launcher.host.links.addresses import TOKEN_VARIABLE, read_token, split_address
from launcher.host.links.session import WRONG_TOKEN, Session
from launcher.host.links.uplink import find_route
from launcher.host.member import Member
from launcher.host.ports import Ports
from launcher.protocol.hosts import REFUSED, RESET, RETRY, STOP, Admitted, Dismiss
from launcher.settings.config import Config

log = logging.getLogger(__name__)
_RETRY_S = 0.25
_FAILED_HANDSHAKES = 4  # before the token counts as wrong. A single failure may be a launcher that was just ending.
_STOPPED = "This host left the cluster before this request had finished."


class Agent:
    def __init__(self, joining: Joining, own: Config) -> None:
        """`own` has the settings that were given to `paddock join`."""
        self._joining, self._own = joining, own
        self._first_host, self._port = split_address(joining.launcher, "The launcher's address")
        self._secret = stretch(read_token())
        self._certificate = read_certificate(own)
        self._id = secrets.token_hex(16)
        self._clock = Clock()
        self._member: Member | None = None
        self._first_launcher: str | None = None  # the last that admitted this host
        self._replaced: set[str] = set()  # first launchers that it must never obey again
        self._has_joined = False
        self._signals = 0
        self._leave_by: float | None = None

    async def run(self, addresses_fd: int | None) -> None:
        """Returns after a requested stop. Raises `Refused`. `addresses_fd` gives each new first host's address."""
        if addresses_fd is not None:
            asyncio.get_running_loop().add_reader(addresses_fd, self._follow, addresses_fd)
        if ports := self._open_ports():  # A port that is taken is refused before any download.
            ports.close()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        Hangups(self._on_hangup)
        tasks = [asyncio.create_task(self._keep_joining()), asyncio.create_task(self._keep_time())]
        is_clean = False
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            log.info("stopped: %s", done.pop().result())
            is_clean = True
        finally:
            for task in tasks:
                task.cancel()
            await self._drop_member(_STOPPED, flush=is_clean)

    def _open_ports(self) -> Ports | None:
        """They are open only while this host is in a cluster, so no client waits for front ends that do not run."""
        if "port" not in self._joining.own_settings:
            return None
        return Ports(self._own.host, self._own.port, None, self._certificate)

    def _follow(self, addresses_fd: int) -> None:
        if not (addresses := os.read(addresses_fd, 4096).decode().split()):
            asyncio.get_running_loop().remove_reader(addresses_fd)
        elif addresses[-1] != self._joining.launcher:
            self._joining = replace(self._joining, launcher=addresses[-1])
            self._first_host, self._port = split_address(addresses[-1], "The launcher's address")
            if self._member and self._member.session:
                self._member.session.end = Dismiss(RETRY, "the first host has moved")

    def _on_signal(self) -> None:
        self._signals += 1
        self._leave_by = self._clock.now
        if self._member and self._signals == 1:
            log.info("leaving, once this host's requests have moved away; a second signal leaves at once")
            self._leave_by += self._member.config.drain_timeout
            self._member.leave()

    def _on_hangup(self) -> None:
        if not self._signals:  # It must not hurry a leave that has begun.
            self._on_signal()

    async def _keep_time(self) -> str:
        """Returns why this host has left."""
        while True:
            elapsed_s, member = await self._clock.tick(), self._member
            if member:
                member.tick(elapsed_s)
                if refusal := member.host.front_ends.unfit or member.host.front_ends.failure:
                    raise Refused(refusal)
            if self._leave_by is None:
                continue
            if not member or (not member.session and member.host.front_ends.is_drained):
                return "it was asked to"
            if self._clock.now > self._leave_by:
                return "the time to move its requests away is over"

    async def _keep_joining(self) -> str:
        """Returns why the first launcher has sent this host away."""
        last, repeats = None, 0
        while True:
            end, was_admitted = await self._try_once()
            if end.then == REFUSED:
                raise Refused(f"The launcher at {self._joining.launcher} refused this host. {end.reason}")
            if end.then == STOP:
                return end.reason
            repeats = repeats + 1 if end == last and not was_admitted else 1
            if end is WRONG_TOKEN and repeats == _FAILED_HANDSHAKES and not self._has_joined:
                raise Refused(
                    f"{self._joining.launcher} did not accept this host's {TOKEN_VARIABLE}: give it the launcher's."
                )
            if repeats == 1:
                log.warning("not joined to %s (%s); trying again", self._joining.launcher, end.reason)
            if end.then == RESET:
                await self._drop_member(end.reason)
            elif self._member and self._member.away_s > (patience_s := self._member.config.startup_timeout):
                await self._drop_member(f"The first host has been away for --startup-timeout ({patience_s:g} s).")
            last = end
            await asyncio.sleep(_RETRY_S)

    async def _try_once(self) -> tuple[Dismiss, bool]:
        """Returns why it ended, and whether this host was admitted."""
        try:
            own_ip, first_host_ip = await asyncio.to_thread(find_route, self._first_host, self._port)
        except (OSError, UnicodeError) as error:
            return Dismiss(RETRY, str(error)), False
        session = Session(first_host_ip, self._port, self._secret, self._obey)
        try:
            end = await self._take_part(session, own_ip, first_host_ip)
            was_admitted = bool(self._member and self._member.session)
            self._has_joined |= was_admitted
            return end, was_admitted
        finally:
            if self._member:
                self._member.session = None
            session.close()

    async def _take_part(self, session: Session, own_ip: str, first_host_ip: str) -> Dismiss:
        if not (welcome := await session.greet()):
            assert session.end
            return session.end
        if welcome.launcher in self._replaced:
            return Dismiss(RETRY, "the launcher there was replaced by another: stop it, and start a new one")
        if self._member and not self._member.carry_over(welcome):
            await self._drop_member("The cluster was started again with another model or other flags.")
        if not self._member:
            # After an earlier cluster, memory that looks taken may be that cluster's weights, which are about to go.
            prepared = await prepare(self._joining, welcome, checks_room=not self._has_joined)
            self._member = Member(self._id, self._joining, prepared, welcome, self._open_ports())
        is_successor = welcome.launcher != self._first_launcher
        session.send(self._member.offer(own_ip, first_host_ip, self._secret, with_record=is_successor))
        return await session.await_end(self._member.config.host_timeout)

    def _obey(self, session: Session, message: object) -> None:
        if isinstance(message, Admitted) and session.welcome:
            if self._first_launcher not in (None, session.welcome.launcher):
                self._replaced.add(self._first_launcher)
            self._first_launcher = session.welcome.launcher
        if self._member:
            self._member.obey(session, message)

    async def _drop_member(self, reason: str, *, flush: bool = False) -> None:
        """End all of this host's processes. Open requests get `reason` as their error."""
        if member := self._member:
            if reason is not _STOPPED:
                log.warning("ending this host's processes. %s", reason)
            self._member = None
            await asyncio.shield(member.close(reason, flush=flush))
