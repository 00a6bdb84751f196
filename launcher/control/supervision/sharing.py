"""Keeps every ready cache manager told of the pools of its model, so that any lease can be the source of any other.

A pool's memory lasts until its owner and all that map it have let go, so this also knows which places are busy.
"""

from ipc.curve import tcp_address
from ipc.messages import ClosePools, Pools, RemotePools
from launcher.control.effects import Effects
from launcher.control.state import State
from launcher.control.units import Closing, Manager, Phase, Replica
from launcher.planning.plan import Place

_CLOSE_DEADLINE_S = 30.0  # After this a replica starts there anyway. At worst, that start fails.


class Sharing:
    def __init__(self, state: State, effects: Effects) -> None:
        self._state, self._effects = state, effects

    def welcome(self, reader: Manager) -> None:
        """Tell a newly surveyed manager which pools to close and to map, since it may have missed earlier orders."""
        closed = set(reader.listening.replicas) - reader.kept_pools
        reader.closing = [each for each in reader.closing if each.plan.name not in reader.kept_pools]
        for name in [*(each.plan.name for each in reader.closing), *sorted(closed)]:
            self._effects.send(reader.address, ClosePools(name))
        for owner in self._ready(reader.model):
            for pools in owner.pools.values():
                self._introduce(pools, owner, reader)

    def open(self, owner: Manager, pools: Pools) -> None:
        if owner.pools.setdefault(pools.replica, pools) is pools:
            for reader in self._ready(owner.model):
                self._introduce(pools, owner, reader)

    def close(self, replica: Replica) -> None:
        replica.manager.pools.pop(replica.name, None)
        for manager in self._ready(replica.model):
            self._effects.send(manager.address, ClosePools(replica.name))
        for manager in self._state.managers.values():
            may_have_it = manager.is_listening or manager.phase is Phase.STOPPING
            if may_have_it and (manager.node, manager.model) == (replica.node, replica.model):
                manager.closing.append(Closing(replica.plan, self._state.now + _CLOSE_DEADLINE_S))

    def closed(self, manager: Manager, replica: str) -> None:
        if closing := next((each for each in manager.closing if each.plan.name == replica), None):
            manager.closing.remove(closing)

    def closing_places(self, node: str) -> set[Place]:
        """The places on this host where a cache manager may still hold a closed pool's memory."""
        managers = (manager for manager in self._state.managers.values() if manager.node == node)
        closing = (each for manager in managers for each in manager.closing)
        return {place for each in closing if self._state.now < each.due for place in each.plan.places}

    def _introduce(self, pools: Pools, owner: Manager, reader: Manager) -> None:
        if reader.node != owner.node:
            self._effects.send(reader.address, RemotePools(pools.replica, self._address_of(owner, reader)))
        elif reader is not owner:
            self._effects.send(reader.address, pools)

    def _address_of(self, owner: Manager, reader: Manager) -> str:
        """Only the first host gives a wildcard as its address, and every other host knows where it reached that."""
        address, reached_at = owner.listening.peer_address, self._state.hosts[reader.node].offer.first_host_address
        for wildcard in ("0.0.0.0", "::"):
            address = address.replace(tcp_address(wildcard, 0)[:-1], tcp_address(reached_at, 0)[:-1])
        return address

    def _ready(self, model: int) -> list[Manager]:
        return [each for each in self._state.managers.values() if each.phase is Phase.READY and each.model == model]
