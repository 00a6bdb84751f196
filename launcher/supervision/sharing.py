"""Keeps every ready cache manager told of the others' pools, so that any lease can be the source of any other."""

from ipc.messages import ClosePools, Pools, RemotePools
from launcher.routing.leases import Outbox
from launcher.supervision.units import Manager, Phase


class Sharing:
    def __init__(self, managers: dict[str, Manager], outbox: Outbox) -> None:
        self._managers, self._outbox = managers, outbox

    def welcome(self, reader: Manager) -> None:
        for owner in self._ready():
            for pools in owner.pools.values():
                self._introduce(pools, owner, reader)

    def open(self, owner: Manager, pools: Pools) -> None:
        if owner.pools.setdefault(pools.replica, pools) is pools:
            for reader in self._ready():
                self._introduce(pools, owner, reader)

    def close(self, owner: Manager, replica: str) -> None:
        owner.pools.pop(replica, None)
        for manager in self._ready():
            self._outbox.send(manager.name, ClosePools(replica))

    def _introduce(self, pools: Pools, owner: Manager, reader: Manager) -> None:
        if reader.node != owner.node:
            self._outbox.send(reader.name, RemotePools(pools.replica, owner.listening.peer_address))
        elif reader is not owner:
            self._outbox.send(reader.name, pools)

    def _ready(self) -> list[Manager]:
        return [manager for manager in self._managers.values() if manager.phase is Phase.READY]
