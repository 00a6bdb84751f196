"""Which replicas are wanted and where, as hosts come and go.

The flags and `paddock scale` set each role's count. Late hosts can bring replicas beyond it, which go when they do;
below it, replicas are missing. A missing replica waits for an idle or a new host: on a busy one, the other workers
would have to restart to share their cores.
"""

import logging
from collections import Counter

from launcher.control.effects import Effects
from launcher.control.state import State
from launcher.control.supervision.supervisor import Supervisor
from launcher.planning.plan import OWN_NODE, ReplicaPlan, lay_out, with_counts
from launcher.protocol.control import Vacated
from launcher.settings.config import MAX_WORKERS, roles


class Capacity:
    def __init__(self, state: State, effects: Effects, supervisor: Supervisor) -> None:
        self._state, self._effects, self._supervisor = state, effects, supervisor

    def try_out(self, asked: dict[str, int], only_on: set[str] | None = None) -> list[ReplicaPlan]:
        """The plans for these numbers of replicas, with the other roles unchanged. It starts nothing. See `lay_out`."""
        state = self._state
        config = with_counts(state.config, dict(Counter(state.counts) | state.placed) | asked)
        return lay_out(config, state.members, state.plans, only_on=only_on, reserved_names=state.replicas)

    def scale(self, asked: dict[str, int]) -> None:
        """The first call starts the replicas. Raises `Refused`."""
        plans = self.try_out(asked)
        self._state.counts |= asked
        self._state.has_started = True
        self.follow(plans)

    def join(self, node: str) -> None:
        """Make a host a member. A late one takes missing replicas, or else adds the workers that it offers."""
        state, host = self._state, self._state.hosts[node]
        host.is_member = True
        if not state.has_started:
            return
        # A new first host takes as many replicas as the last one ran, even if late hosts have made up the counts.
        as_before = Counter(state.counts) | (state.placed + host.predecessors_replicas)
        plans, devices = self.try_out(as_before, {node}), len(state.members[node].inventory.devices)
        sizes = {role: ranks for role, (_, ranks) in roles(state.config).items() if ranks <= devices}
        # A host whose devices are drained may have too few left for a replica.
        has_room = host.offer.role in sizes if host.offer.role else bool(sizes)
        if node != OWN_NODE and has_room and not any(plan.node == node for plan in plans):
            role = host.offer.role or list(sizes)[-1]
            room = min(max(host.offer.workers, sizes[role]), MAX_WORKERS - sum(len(plan.devices) for plan in plans))
            plans = self.try_out({role: state.placed[role] + max(room, 0) // sizes[role]}, {node})
        self.follow(plans)

    def lose(self, node: str, cause: str) -> None:
        """Forget a host. Call `fill_idle_hosts` afterwards, to find its replicas another place."""
        self._supervisor.lose_host(node, cause)
        self._state.hosts.pop(node, None)

    def fill_idle_hosts(self) -> None:
        state = self._state
        if state.has_started:
            self.follow(self.try_out({}, state.members.keys() - state.leaving - {plan.node for plan in state.plans}))

    def retire_hosts(self) -> None:
        """Empty the hosts that want to leave. Requests that have nowhere to move first get the time to finish."""
        state = self._state
        for node in sorted(leaving := state.leaving):
            host = state.hosts[node]
            stayers = (each for each in state.replicas.values() if each.takes_requests and each.node not in leaving)
            is_needed = state.is_recovering or (state.journals and not any(stayers))
            if host.is_member and not is_needed:
                host.is_member = False
                self.fill_idle_hosts()
            if all(replica.node != node for replica in state.replicas.values()):
                self._effects.note("left", node, f"host {node} has left")
                self._effects.report(Vacated(node))
                self._supervisor.lose_host(node, "left with its host")
                host.is_member, host.is_leaving, host.has_left = False, False, True

    def follow(self, plans: list[ReplicaPlan]) -> None:
        """Have the supervisor run these plans, and warn of a host that gets more workers than it has cores."""
        before = self._state.plans
        for node, workers in Counter(plan.node for plan in plans for _ in plan.devices).items():
            cores, where = self._state.hosts[node].offer.inventory.threads, f" on {node}" if node else ""
            if workers > cores and any(plan.node == node and plan not in before for plan in plans):
                text = f"{workers} workers share {cores} core(s){where}, so each will be slower"
                self._effects.log(text, logging.WARNING)
        self._supervisor.set_plan(plans)
