"""The launcher's own host, with what a `RemoteHost` learns from its agent."""

import socket
from dataclasses import replace

from ipc.messages import PeerSettings
from launcher.devices.machine import free_memory
from launcher.host.host import Host
from launcher.host.links.addresses import for_role, wildcard


class OwnHost(Host):
    name = socket.gethostname()
    state = "up"
    peer_settings: PeerSettings | None = None  # with --listen

    @property
    def address(self) -> str:
        return self.peer_settings.host if self.peer_settings else ""

    def was_reached_at(self, address: str) -> None:
        """Mooncake's engine must know its own address. Over ZMQ, each host can use the one that works for it."""
        settings = self.peer_settings
        if settings and settings.protocol == "mooncake" and settings.host == wildcard(settings.host):
            self.peer_settings = replace(settings, host=address)

    def free_bytes(self) -> int:
        return free_memory()

    def peers(self, role: str) -> PeerSettings | None:
        return self.peer_settings and for_role(self.peer_settings, role)
