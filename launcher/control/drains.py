"""Takes devices out of use, and gives them back. A device on a joined host is named as `gpu:0@host`."""

from collections import Counter
from dataclasses import replace

from ipc.errors import Refused
from launcher.control.capacity import Capacity
from launcher.control.effects import Effects
from launcher.control.state import State
from launcher.control.units import Phase
from launcher.planning.plan import OWN_NODE, ReplicaPlan
from launcher.protocol.names import on_node


class Drains:
    def __init__(self, state: State, effects: Effects, capacity: Capacity) -> None:
        self._state, self._effects, self._capacity = state, effects, capacity

    def drain(self, name: str) -> list[str]:
        """Returns the replicas that are to start elsewhere. Raises `Refused`."""
        state = self._state
        if not (devices := self._find_devices(name)):
            hosts = ", ".join(host.offer.name or node for node, host in state.hosts.items())
            raise Refused(
                f"There is no device, host or replica {name!r}. The cluster has the hosts {hosts} and the replicas "
                f"{', '.join(plan.name for plan in state.plans)}, and `paddock status` shows their devices."
            )
        gone = [plan for plan in state.plans if any(on_node(each, plan.node) in devices for each in plan.devices)]
        if all(plan in gone or state.replicas[plan.name].phase is Phase.GIVEN_UP for plan in state.plans):
            raise Refused(
                f"Draining {name} would stop the last replica: add one with `paddock scale` or `paddock join`."
            )
        state.counts = dict(Counter(state.counts) | state.placed)  # So that a late host's replicas come back too.
        state.drained = dict.fromkeys(devices, name) | state.drained
        self._effects.note("drained", "cluster", f"taking {', '.join(devices)} out of use, on request")
        return self._lay_out_again(gone)

    def undrain(self, name: str) -> list[str]:
        """A replica's name stands for the devices that it had when it was drained. Raises `Refused`."""
        state = self._state
        devices = [device for device, given in state.drained.items() if name in (device, given)]
        if not (devices := devices or [each for each in self._find_devices(name) if each in state.drained]):
            others = f"These devices are: {', '.join(state.drained)}" if state.drained else "No device is"
            raise Refused(f"{name!r} is not drained. {others}.")
        state.drained = {device: given for device, given in state.drained.items() if device not in devices}
        self._effects.note("undrained", "cluster", f"{', '.join(devices)} may be used again")
        return self._lay_out_again([]) if state.missing else []

    def _find_devices(self, name: str) -> list[str]:
        state = self._state
        if plan := next((plan for plan in state.plans if plan.name == name.partition(".")[0]), None):
            return [on_node(device, plan.node) for device in plan.devices]
        for node, host in state.hosts.items():
            devices, called = host.offer.inventory.devices, host.offer.name if node == OWN_NODE else node
            if named := [each for each in devices if name in (called, on_node(each, node), on_node(each, called))]:
                return [on_node(device, node) for device in named]
        return []

    def _lay_out_again(self, gone: list[ReplicaPlan]) -> list[str]:
        state, before = self._state, {plan.name: plan for plan in self._state.plans}
        plans = self._capacity.try_out({}, state.members.keys() - state.leaving)
        for node in {plan.node for plan in plans}:
            added = [plan for plan in plans if plan.node == node and plan.name not in before]
            if (heirs := self._inherit_cores(added, [plan for plan in gone if plan.node == node])) is not None:
                plans = [(heirs | before)[plan.name] if plan.node == node else plan for plan in plans]
        self._capacity.follow(plans)
        return [plan.name for plan in plans if plan.name not in before]

    def _inherit_cores(self, added: list[ReplicaPlan], gone: list[ReplicaPlan]) -> dict[str, ReplicaPlan] | None:
        """If each new replica can take a drained one's cores, the host's other replicas need not restart."""
        if len(added) > len(gone) or any(
            self._nearness(a) != self._nearness(b) for a, b in zip(added, gone, strict=False)
        ):
            return None
        return {
            new.name: replace(new, cores=old.cores, threads=old.threads) for new, old in zip(added, gone, strict=False)
        }

    def _nearness(self, plan: ReplicaPlan) -> list[list[int] | None]:
        """For each of the replica's ranks, the cores that are near its device."""
        return list(map(self._state.hosts[plan.node].offer.inventory.near_cores.get, plan.devices))
