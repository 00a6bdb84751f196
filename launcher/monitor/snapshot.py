"""Keeps what needs a memory (totals, rates, waits, the history), and makes the snapshot that every view reads."""

import os
import time
from collections import Counter, deque
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from ipc.messages import TIERS
from ipc.version import VERSION
from launcher.log.output import dropped_lines
from launcher.monitor.processes import HostView, ProcessLists
from launcher.monitor.totals import Totals
from launcher.protocol.events import MOST_WAITS, OUTCOMES, Figures, Json
from launcher.settings.config import Config

HISTORY_POINTS = 600  # one a second
RATE_WINDOW_S = 5
LATENCY_WINDOW_S = 60
_TIER_COUNTS = ("asked_tokens", "hit_tokens", "read_bytes", "written_bytes")
_WORKER_COUNTS = ("computed_prompt_tokens", "generated_tokens")
_SHOWN_COUNTS = (*_WORKER_COUNTS, "hand_offs", "resumed", "preemptions", "draft_tokens", "kept_draft_tokens")
_USAGE_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")


class Mark(NamedTuple):
    at: float  # on the monotonic clock
    totals: dict[str, Counter[str]]  # by replica


class Snapshots:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.totals = Totals()
        self.view: Json = {}  # the controller's last
        self.history: deque[Json] = deque(maxlen=HISTORY_POINTS)
        self._waits: dict[str, deque[tuple[float, float]]] = {
            kind: deque(maxlen=MOST_WAITS) for kind in ("first_token", "between_tokens")
        }
        self._began = time.monotonic()
        self._marks: deque[Mark] = deque([Mark(self._began, {})], maxlen=RATE_WINDOW_S + 1)
        self._lists = ProcessLists()

    @property
    def load(self) -> dict[str, int]:
        return dict(self.view.get("load") or {"running": 0, "waiting": 0})

    def take_in(self, figures: Figures) -> None:
        self.totals.add(figures.counts)
        self.view, now = figures.view or self.view, time.monotonic()
        for kind, waits in self._waits.items():
            waits.extend((now, seconds) for seconds in figures.waits.get(kind, ()))

    def add_point(self) -> None:
        """Call it once a second."""
        before, replicas = self._marks[-1], self.totals.by_subject["replica"]
        self._marks.append(Mark(time.monotonic(), {name: sums.copy() for name, sums in replicas.items()}))
        pools, gaps = self._pools_by_tier(), self._waits_since("between_tokens", before.at)
        self.history.append(
            {
                "time": round(time.time(), 3),
                **_rates(before, self._marks[-1], replicas),
                **self.load,
                "first_token_s": _quantile(self._waits_since("first_token", before.at), 0.5),
                "between_tokens_s": _quantile(gaps, 0.5),
                "longest_gap_s": _quantile(gaps, 1),
                "fill": {tier: _share(each, "used_blocks", "cached_blocks") for tier, each in pools.items()},
                "used": {tier: _share(each, "used_blocks") for tier, each in pools.items()},
            }
        )

    def take(self, hosts: list[HostView], controllers_time: float) -> Json:
        now, totals, pools = time.monotonic(), self.totals, self._pools_by_tier()
        lists, replicas = self._lists.describe(self.view, hosts, controllers_time), totals.by_subject["replica"]
        launcher = {"pid": os.getpid(), "node": hosts[0].name, "uptime_s": round(now - self._began, 1)}
        return {
            "version": VERSION,
            "time": round(time.time(), 3),
            "launcher": launcher | vars(hosts[0].report.launcher),
            **lists,
            "workers": [each | {n: replicas[each["replica"]][n] for n in _WORKER_COUNTS} for each in lists["workers"]],
            "replicas": [each | self._replica(each["name"], pools.get("device", [])) for each in lists["replicas"]],
            "missing_replicas": self.view.get("missing_replicas", 0),
            "drained": self.view.get("drained", []),
            "autoscale": self.view.get("autoscale"),
            "restarts": totals.sum("replica", "restarts") + totals.sum("manager", "restarts"),
            "dropped_frames": totals.sum("cluster", "dropped_frames") + totals.sum("manager", "dropped_frames"),
            "dropped_log_lines": dropped_lines(),
            "tiers": self._tiers(pools),
            "requests": {
                **self.load,
                **{outcome: totals.sum("requests", outcome) for outcome in OUTCOMES},
                **{count: totals.sum("replica", count) for count in (*_SHOWN_COUNTS, *_USAGE_COUNTS)},
                **_rates(self._marks[0], self._marks[-1], replicas),
            },
            "latency": {
                "window_s": LATENCY_WINDOW_S,
                **{f"{kind}_s": _percentiles(self._waits_since(kind, now - LATENCY_WINDOW_S)) for kind in self._waits},
            },
        }

    def _waits_since(self, kind: str, start: float) -> list[float]:
        """Those that were reported after this reading of the monotonic clock, shortest first."""
        return sorted(seconds for _, seconds in takewhile(lambda wait: wait[0] > start, reversed(self._waits[kind])))

    def _pools_by_tier(self) -> dict[str, list[Json]]:
        pools: dict[str, list[Json]] = {}
        for manager in self.view.get("cache_managers", []):
            for pool in manager["pools"]:
                if pool["tier"] in TIERS:
                    pools.setdefault(pool["tier"], []).append(pool)
        return pools

    def _replica(self, name: str, device_pools: list[Json]) -> Json:
        first, last = self._marks[0], self._marks[-1]
        pools = [pool for pool in device_pools if pool["replica"] == name]
        steps, busy_s = (_growth(first, last, [name], count) for count in ("steps", "step_s"))
        return {
            **_rates(first, last, [name]),
            "step_s": round(busy_s / steps, 6) if steps else None,
            "cache_fill": _share(pools, "used_blocks", "cached_blocks"),
            "cache_used": _share(pools, "used_blocks"),
            **{count: self.totals.by_subject["replica"][name][count] for count in _SHOWN_COUNTS},
        }

    def _tiers(self, pools: dict[str, list[Json]]) -> list[Json]:
        has_peers, has_store = len(self.view.get("cache_managers", [])) > 1, self._config.kvcache_storage_backend
        exists = {"device": True, "host": "host" in pools, "peer": has_peers, "store": bool(has_store)}
        return [self._tier(tier, pools.get(tier, [])) for tier in exists if exists[tier]]

    def _tier(self, tier: str, pools: list[Json]) -> Json:
        sums = [each for label, each in self.totals.by_subject["tier"].items() if label.split()[-1] == tier]
        counts = {count: sum(each[count] for each in sums) for count in _TIER_COUNTS}
        return {
            "tier": tier,
            "bytes": sum(pool["bytes"] for pool in pools) or None,
            "fill": _share(pools, "used_blocks", "cached_blocks"),
            "used": _share(pools, "used_blocks"),
            "hit_rate": _ratio(counts["hit_tokens"], counts["asked_tokens"]),
            **counts,
        }


def _growth(first: Mark, last: Mark, replicas: Iterable[str], count: str) -> float:
    none = Counter[str]()
    return sum(last.totals.get(name, none)[count] - first.totals.get(name, none)[count] for name in replicas)


def _rates(first: Mark, last: Mark, replicas: Iterable[str]) -> dict[str, float]:
    seconds = (last.at - first.at) or 1
    names = {"tokens_per_s": "generated_tokens", "prompt_tokens_per_s": "computed_prompt_tokens"}
    return {rate: round(_growth(first, last, replicas, count) / seconds, 1) for rate, count in names.items()}


def _share(pools: list[Json], *kinds: str) -> float | None:
    return _ratio(sum(pool[kind] for pool in pools for kind in kinds), sum(pool["blocks"] for pool in pools))


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


def _quantile(ordered: list[float], share: float) -> float | None:
    return round(ordered[min(int(len(ordered) * share), len(ordered) - 1)], 6) if ordered else None


def _percentiles(ordered: list[float]) -> dict[str, Any] | None:
    return {f"p{percent}": _quantile(ordered, percent / 100) for percent in (50, 90, 99)} if ordered else None
