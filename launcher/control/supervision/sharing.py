"""Keeps every ready cache manager told of the others' pools, so that any lease can be the source of any other.

A pool's memory lasts until its owner and all that map it have let go, so this also knows which places are busy.
"""

from ipc.messages import ClosePools, Pools, RemotePools
from launcher.control.routing.leases import Outbox
from launcher.control.supervision.units import Closing, Manager, Phase, Replica
from launcher.planning.plan import Place

_CLOSE_DEADLINE_S = 30.0  # Then the place is tried all the same, which at worst fails the replica that tries it.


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

    def close(self, replica: Replica, now: float) -> None:
        replica.manager.pools.pop(replica.name, None)
        for manager in self._ready():
            self._outbox.send(manager.name, ClosePools(replica.name))
        for manager in self._managers.values():
            if manager.node == replica.node and manager.phase in (Phase.READY, Phase.STOPPING):
                manager.closing.append(Closing(replica.name, replica.plan.places, now + _CLOSE_DEADLINE_S))

    def closed(self, manager: Manager, replica: str) -> None:
        if closing := next((each for each in manager.closing if each.replica == replica), None):
            manager.closing.remove(closing)

    def closing_places(self, node: str, now: float) -> set[Place]:
        closing = (each for manager in self._managers.values() if manager.node == node for each in manager.closing)
        return {place for each in closing if now < each.due for place in each.places}

    def _introduce(self, pools: Pools, owner: Manager, reader: Manager) -> None:
        if reader.node != owner.node:
            self._outbox.send(reader.name, RemotePools(pools.replica, owner.listening.peer_address))
        elif reader is not owner:
            self._outbox.send(reader.name, pools)

    def _ready(self) -> list[Manager]:
        return [manager for manager in self._managers.values() if manager.phase is Phase.READY]
