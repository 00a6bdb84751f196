"""How many replicas each role would keep fully busy. It reads the counts that are kept for the metrics anyway.

A prefill replica is busy for as long as its steps take. But one that decodes is never idle while it has one request,
and part of each step costs the same however full the batch is. That part counts only as far as the batch was full.
"""

import math
from collections import Counter, defaultdict

from launcher.control.journal import LeaseState
from launcher.control.state import State
from launcher.control.units import Replica
from launcher.protocol.events import Counts

_SAMPLE_S = 0.9  # The monitor asks once a second, and more often when someone watches.
_MEMORY_S = 15.0  # A sample that is this old counts for 1/e of a new one.
_RECENT_S = 4.0  # likewise, for the trend
_LONGEST_MEMORY_S = 180.0  # for a load that has not shifted
_FIRST_LOOK_S = 5.0


class Demand:
    def __init__(self, state: State) -> None:
        self._state = state
        self.need: dict[str, float] = {}  # in replicas, by role. It is empty until there has been time to measure it.
        self.outlook: dict[str, float] = {}  # what the need is expected to become
        self.requests_per_s = 0.0  # the rate of requests behind those two estimates
        self.fixed_s = 0.0  # the part of a step that does not grow with its batch, as far as that is known
        self.held = 0.0  # decode replicas that the running requests would fill
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)  # since the last sample, by replica
        self._sums: defaultdict[str, float] = defaultdict(float)  # over all samples, fading
        self._recent: defaultdict[str, float] = defaultdict(float)  # the same, fading sooner
        self._sampled_at: float | None = None
        self._backlog = 0
        self._steady_prefill = self._steady_s = 0.0  # its mean need since that last shifted, and for how long

    def take_in(self, counts: Counts) -> float:
        """Returns the length of the sample that these counts complete, or 0."""
        state = self._state
        if self._sampled_at is None or not state.has_served or state.is_recovering or state.parked:
            self._sampled_at, self._backlog = state.now, self._count_backlog()
            self._counts.clear()
            return 0.0
        for name, each in counts.get("replica", {}).items():
            self._counts[name].update(each)
        self._sums["jobs"] += counts.get("cluster", {}).get("", {}).get("jobs", 0)
        if (seconds := state.now - self._sampled_at) < _SAMPLE_S:
            return 0.0
        sample = self._sample() | {"seconds": seconds}
        for sums, memory_s in ((self._sums, _MEMORY_S), (self._recent, _RECENT_S)):
            for name in sample.keys() | sums.keys():
                sums[name] = sums[name] * math.exp(-seconds / memory_s) + sample.get(name, 0.0)
        self._sampled_at = state.now
        self._counts.clear()
        if self._sums["seconds"] >= _FIRST_LOOK_S:
            self._estimate(seconds)
        return seconds

    def _sample(self) -> dict[str, float]:
        state, sample, self.held = self._state, defaultdict[str, float](float), 0.0
        shortest = state.learnt.shortest_step_s
        for name in shortest.keys() - {name for name, each in state.replicas.items() if each.serving_since is not None}:
            del shortest[name]  # It may come back with other weights or cores.
        stepped = [(each, counts) for each in state.replicas.values() if (counts := self._counts[each.name])["steps"]]
        for replica, counts in stepped:
            if replica.role != "prefill" and replica.serving_since is not None:
                mean_s = counts["step_s"] / counts["steps"]
                shortest[replica.name] = min(mean_s, shortest.get(replica.name, mean_s))
        self.fixed_s = min(shortest.values(), default=0.0)
        for replica, counts in stepped:
            sample[replica.role] += counts["step_s"]
            if replica.role == "prefill":
                sample["computed"] += counts["computed_prompt_tokens"]
            else:
                fill = self._fill(replica, counts)
                sample[replica.role] -= min(self.fixed_s * counts["steps"], counts["step_s"]) * (1 - fill)
                self.held += fill
        before, self._backlog = self._backlog, self._count_backlog()
        sample["arrived"] = sample["computed"] + self._backlog - before
        sample["open"], sample["admitted"] = len(state.journals), len(state.journals) - len(state.queue)
        return sample

    def _fill(self, replica: Replica, counts: Counter[str]) -> float:
        """How full its steps were, by the first limit that they would reach: requests, tokens or blocks."""
        config, task, steps = self._state.models[self._state.serving].config, replica.manager.task, counts["steps"]
        assert config.max_num_batched_tokens
        rows = counts["generated_tokens"] - counts["kept_draft_tokens"]
        tokens = rows + counts["computed_prompt_tokens"]
        fill = max(rows / steps / config.max_num_seqs, tokens / steps / config.max_num_batched_tokens)
        # Requests that wait for prefill have blocks here too, but they are not this role's work yet.
        tables = [lease.blocks for lease in replica.leases.values() if lease.has_writer]
        if task and sum(map(len, tables)) > fill * task.device_blocks:  # Finding the shared ones is slower.
            fill = max(fill, len(set[int]().union(*tables)) / task.device_blocks)
        return min(fill, 1.0)

    def _count_backlog(self) -> int:
        """The tokens that prefill replicas have been given, and have yet to compute."""
        return sum(
            len(lease.journal.job.prompt) - lease.count
            for replica in self._state.replicas.values()
            if replica.role == "prefill"
            for lease in replica.leases.values()
            if lease.state in (LeaseState.FILLING, LeaseState.RUNNING) and not lease.journal.has_output
        )

    def _estimate(self, seconds: float) -> None:
        sums = self._sums
        need = {role: max(sums[role], 0.0) / sums["seconds"] for role in self._state.counts}
        if "prefill" in need and sums["computed"] >= 1:  # What it was given may be far more than it could compute.
            need["prefill"] *= max(sums["arrived"], 0.0) / sums["computed"]
        # Nothing is known of the requests that wait for a slot, so they count as being like the others.
        crowding = max(sums["open"] / max(sums["admitted"], 1.0), 1.0)
        self.need = {role: replicas * crowding for role, replicas in need.items()}
        self.outlook = dict(self.need)
        if "decode" in need:  # An answer's work is spread over its whole length, so a rise has further to go.
            recent = max(self._recent["decode"], 0.0) / self._recent["seconds"]
            self.outlook["decode"] = (recent + 3 * max(recent - need["decode"], 0.0)) * crowding
            self.outlook["prefill"] = self._steady(need["prefill"], seconds) * crowding
        self.requests_per_s = (sums["jobs"] + len(self._state.queue)) / sums["seconds"]

    def _steady(self, need: float, seconds: float) -> float:
        """Prompts come in lumps. So their work is averaged for longer, until it differs by more than chance would."""
        chance = 2.5 / math.sqrt(2 * max(self._sums["jobs"], 1.0))  # A fading sum of n is as sure as a plain one of 2n.
        if abs(need - self._steady_prefill) > chance * self._steady_prefill:
            self._steady_s = 0.0
        self._steady_s = min(self._steady_s + seconds, _LONGEST_MEMORY_S)
        self._steady_prefill += (need - self._steady_prefill) * min(seconds / self._steady_s, 1.0)
        return self._steady_prefill
