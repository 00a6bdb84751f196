"""Probes: requests of Paddock's own, which tell a broken replica from a poison request. It does no I/O.

A probe has a lease and is placed like any request, so a runner sees nothing unusual. But the router never hears of it,
and its blocks are never published: so no count, cache or store does either.
"""

import itertools
from dataclasses import replace

from ipc.leases import End, Filled, Open, Place, Preempt, Progress, Report
from ipc.sampling import Sampling
from launcher.control.routing.leases import Outbox
from launcher.control.supervision.units import Replica
from launcher.protocol.names import worker_name

_PROMPT_TOKENS = 4
_ANSWER_TOKENS = 2  # one from the prompt's step, and one from a step of decoding


def is_probe(lease: int) -> bool:
    """The router's leases are positive."""
    return lease < 0


class Probes:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._ids = itertools.count(-1, -1)
        self._by_lease: dict[int, Replica] = {}
        self._prompt, self._max_len = [1] * _PROMPT_TOKENS, _PROMPT_TOKENS + _ANSWER_TOKENS

    def fit(self, vocab_size: int, max_model_len: int) -> None:
        """Special tokens are at a vocabulary's ends, so the prompt comes from its middle."""
        self._max_len = min(self._max_len, max_model_len)
        self._prompt = [vocab_size // 2] * max(self._max_len - _ANSWER_TOKENS, 1)

    def begin(self, replica: Replica) -> None:
        lease = replica.probe = next(self._ids)
        self._by_lease[lease] = replica
        self._outbox.send(
            replica.manager.name,
            Open(lease, replica.name, 0, b"probe", False, self._prompt, self._max_len, None, private=True, urgent=True),
        )

    def hear_manager(self, message: Filled | Preempt) -> None:
        if not (replica := self._by_lease.get(message.lease)):
            return
        if isinstance(message, Preempt):  # A copy that made room for it is stuck.
            self.end(replica)
            self.begin(replica)
        else:
            prompt = self._prompt
            place = Place(message.lease, prompt, len(prompt), self._max_len, [], Sampling(), message.blocks, 0, False)
            self._outbox.send(worker_name(replica.name, 0), place)

    def sift(self, replica: Replica, report: Report) -> tuple[Report, Progress | None]:
        """The part of a report that concerns requests, and the probe's last progress if it has ended."""
        others = [each for each in report.all_progress() if each.lease != replica.probe]
        last = next((each for each in report.progress if each.lease == replica.probe and each.let_go), None)
        if last:
            self.end(replica)
        return replace(report, progress=others, plain=[]) if others else Report([]), last

    def end(self, replica: Replica) -> None:
        """Call it once no worker can write to the probe's lease."""
        if replica.probe:
            self._outbox.send(replica.manager.name, End(replica.probe, False))
        self.forget(replica)

    def forget(self, replica: Replica) -> None:
        """Its cache manager has gone, and the lease with it."""
        self._by_lease.pop(replica.probe, None)
        replica.probe = 0
