"""Compares what a host runs with what the record says, and takes over the processes that match.

A host is adopted whole. While it has a stray, which is a process that the record does not name, its census is taken
again and again, and nothing else is heard from it.
"""

from launcher.control.effects import Effects
from launcher.control.state import HostState, State
from launcher.control.supervision.stops import Stops
from launcher.control.units import Manager, Phase, Replica
from launcher.protocol.control import KILL_DEADLINE_S, Census, Expel, Kill, ProcessState, TakeCensus
from launcher.protocol.mail import Address


class Adoption:
    def __init__(self, state: State, effects: Effects, stops: Stops, suspect: int) -> None:
        self._state, self._effects, self._stops, self._suspect = state, effects, stops, suspect

    def ask(self, node: str) -> None:
        self._effects.tell_host(node, TakeCensus(self._state.epoch, self._suspect))

    def ask_again(self) -> None:
        for node, host in self._state.hosts.items():
            if host.has_strays:
                host.has_strays = False
                self.ask(node)

    def hear(self, node: str, host: HostState, census: Census) -> bool:
        """Returns whether the host has now been adopted."""
        state = self._state
        if census.epoch != state.epoch or host.is_surveyed:
            return False
        units = [unit for unit in state.units if unit.node == node]
        starts = {name: unit.start for unit in units if unit.phase is not Phase.DOWN for name in unit.processes}
        known = [each for each in census.processes if starts.get(each.name) == each.start]
        if strays := [each for each in census.processes if each.is_alive and starts.get(each.name) != each.start]:
            self._kill(node, host, strays)
            return False
        host.is_surveyed, host.memory, host.models = True, census.memory, set(census.models)
        if not state.is_assembled:
            front_ends = (Address(node, name) for name in census.front_ends)
            state.awaited.update(each for each in front_ends if each not in state.front_ends)
        by_name = {each.name: each for each in known}
        for unit in units:
            self._adopt(unit, [by_name[name] for name in unit.processes if name in by_name])
        for process in known:  # in the order of their deaths
            if process.death and (owner := state.unit_of(process.name)):
                self._stops.on_death(owner, process.death)
        return True

    def _adopt(self, unit: Manager | Replica, processes: list[ProcessState]) -> None:
        unit.alive = {each.name for each in processes}
        if isinstance(unit, Replica):
            unit.loaded = {each.name: each.loaded for each in processes if each.loaded}
            unit.attached = {each.name for each in processes if each.is_attached}
            unit.writes_orphans = unit.leader.name in unit.attached
        if unit.phase in (Phase.STOPPING, Phase.GIVEN_UP):
            self._stops.kill(unit)
        elif unit.phase is Phase.LOADING and not processes:  # The order to start it was lost with its controller.
            unit.phase, unit.due = Phase.DOWN, 0.0

    def _kill(self, node: str, host: HostState, strays: list[ProcessState]) -> None:
        if host.strays_since is None:
            host.strays_since = self._state.now
        if self._state.now > host.strays_since + KILL_DEADLINE_S:
            self._effects.report(Expel(node, f"SIGKILL did not end its {strays[0].name} within {KILL_DEADLINE_S:g} s"))
            return
        host.has_strays = True
        for stray in strays:
            self._effects.tell_host(node, Kill(stray.name))
