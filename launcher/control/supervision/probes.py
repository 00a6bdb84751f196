"""Probes: requests of Paddock's own, which tell a broken replica from a poison request.

A probe has a lease and is placed like any request, so a runner sees nothing unusual. But the router never hears of it,
and its blocks are never published: so no count, cache or store does either.
"""

from dataclasses import replace

from ipc.leases import End, Filled, Open, Place, Preempt, Progress, Report
from ipc.sampling import Sampling
from launcher.control.effects import Effects
from launcher.control.state import State
from launcher.control.units import Replica

_PROMPT_TOKENS = 4
_ANSWER_TOKENS = 2  # one from the prompt's step, and one from a step of decoding


def is_probe(lease: int) -> bool:
    """A probe's lease has a negative id, and a job's a positive one."""
    return lease < 0


class Probes:
    def __init__(self, state: State, effects: Effects) -> None:
        self._state, self._effects = state, effects

    def begin(self, replica: Replica) -> None:
        lease, (prompt, max_len) = -self._state.new_id(), self._request(replica)
        replica.probe = lease
        self._effects.send(
            replica.manager.address,
            Open(lease, replica.name, 0, b"probe", False, prompt, max_len, None, private=True, urgent=True),
        )

    def hear_manager(self, message: Filled | Preempt) -> None:
        if not (replica := next((each for each in self._state.replicas.values() if each.probe == message.lease), None)):
            return
        if isinstance(message, Preempt):  # A copy that made room for it is stuck.
            self.end(replica)
            self.begin(replica)
        else:
            prompt, max_len = self._request(replica)
            place = Place(message.lease, prompt, len(prompt), max_len, [], Sampling(), message.blocks, 0, False)
            self._effects.send(replica.leader, place)

    def sift(self, replica: Replica, report: Report) -> tuple[Report, Progress | None]:
        """The part of a report that concerns requests, and the probe's last progress if it has ended."""
        others = [each for each in report.all_progress() if each.lease != replica.probe]
        last = next((each for each in report.progress if each.lease == replica.probe and each.let_go), None)
        if last:
            self.end(replica)
        return replace(report, progress=others, plain=[]) if others else Report([], wants_ack=report.wants_ack), last

    def end(self, replica: Replica) -> None:
        """Call it once no worker can write to the probe's lease."""
        if replica.probe:
            self._effects.send(replica.manager.address, End(replica.probe, False))
        replica.probe = 0

    def _request(self, replica: Replica) -> tuple[list[int], int]:
        """Special tokens are at a vocabulary's ends, so the prompt comes from its middle."""
        model = self._state.models[replica.model]
        max_len = min(_PROMPT_TOKENS + _ANSWER_TOKENS, model.sizing.max_model_len)
        return [model.spec.vocab_size // 2] * max(max_len - _ANSWER_TOKENS, 1), max_len
