"""The sockets on which a host serves clients. The launcher holds them, so they stay open while front ends restart."""

import asyncio
import logging
import secrets
import socket
from contextlib import ExitStack
from ipaddress import ip_address

from ipc.addresses import bracketed
from ipc.errors import Refused
from launcher.client.owner import hand_over, listen_for_owner
from launcher.host.certificate import Certificate
from launcher.protocol.jobs import MAX_OPEN_JOBS

log = logging.getLogger(__name__)


class Ports:
    def __init__(self, host: str, port: int, metrics_port: int | None, certificate: Certificate | None) -> None:
        """Raises `Refused`."""
        self._open = ExitStack()
        self.certificate = certificate
        self.listener = self._open.enter_context(_listen(host, port, "--port"))
        self.metrics = self._open.enter_context(_listen(host, metrics_port, "--metrics-port")) if metrics_port else None
        self.owner_token = secrets.token_urlsafe(32)
        ip, port = self.listener.getsockname()[:2]
        reached_at = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(ip, ip)
        if certificate:
            reached_at = certificate.name_for(reached_at, is_public=not ip_address(ip).is_loopback)
        self.url = f"{'https' if certificate else 'http'}://{bracketed(reached_at)}:{port}"
        self._offer_owner_token(ip, port)

    @property
    def descriptors(self) -> list[int]:
        """Those that a front end inherits."""
        sockets = [each.fileno() for each in (self.listener, self.metrics) if each]
        return [*sockets, self.certificate.descriptor] if self.certificate else sockets

    def close(self) -> None:
        self._open.close()

    def _offer_owner_token(self, ip: str, port: int) -> None:
        try:
            listener = self._open.enter_context(listen_for_owner(port))
        except OSError as error:
            log.warning("Commands on this host will need a key: the owner's socket failed (%s).", error.strerror)
            return
        loop = asyncio.get_running_loop()
        loop.add_reader(listener, hand_over, listener, self.owner_token, ip)
        self._open.callback(loop.remove_reader, listener)


def _listen(host: str, port: int, port_flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=MAX_OPEN_JOBS)
    except (OSError, UnicodeError) as error:
        cause = str(error).partition(" (while")[0].rpartition("] ")[2]
        raise Refused(f"Cannot listen on {host} port {port} ({cause}): choose another {port_flag} or --host.") from None
