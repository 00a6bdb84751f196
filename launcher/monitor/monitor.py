"""Keeps what needs a memory (totals, rates, history, the log) and makes the snapshot that every view reads."""

import logging
import os
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from ipc.messages import TIERS
from ipc.version import VERSION
from launcher.control.routing.router import Router
from launcher.control.supervision.supervisor import Supervisor
from launcher.frontend.traffic import TRAFFIC
from launcher.host.links.roster import Hosts
from launcher.host.vitals import Sampler, Vitals
from launcher.log.logbook import Logbook
from launcher.log.output import dropped_lines
from launcher.monitor.records import TIER_COUNTS, Json, Records
from launcher.monitor.totals import Totals
from launcher.settings.config import Config

HISTORY_POINTS = 600  # one a second
RATE_WINDOW_S = 5
LATENCY_WINDOW_S = 60
_SHOWN_COUNTS = (
    "computed_prompt_tokens",
    "generated_tokens",
    "hand_offs",
    "resumed",
    "preemptions",
    "draft_tokens",
    "kept_draft_tokens",
)

Mark = tuple[float, dict[str, Counter[str]]]  # each replica's totals, at a reading of the monotonic clock


class Monitor:
    def __init__(self, config: Config, supervisor: Supervisor, router: Router, hosts: Hosts) -> None:
        self.logbook = Logbook()
        logging.getLogger().addHandler(self.logbook)
        self.weights: str | None = None  # once they have been found
        self.quantization: str | None = None
        self.history: deque[Json] = deque(maxlen=HISTORY_POINTS)
        self.replica_totals: Totals[str] = Totals()
        self.manager_totals: Totals[str] = Totals()  # by role
        self.tier_totals: Totals[tuple[str, str]] = Totals()  # by role and tier
        self._records = Records(config, supervisor, router, hosts)
        self._began = time.monotonic()
        self._marks: deque[Mark] = deque([(self._began, {})], maxlen=RATE_WINDOW_S + 1)
        self._sampler, self._vitals = Sampler(), Vitals()

    def tick(self) -> None:
        """Call it several times a second. It adds a point to the history in each."""
        now, before = time.monotonic(), self._marks[-1]
        if int(now) == int(before[0]):
            return
        self._count()
        self._marks.append((now, {name: sums.copy() for name, sums in self.replica_totals.sums.items()}))
        [self._vitals] = self._sampler.latest([os.getpid()]).values()
        pools = _pools_by_tier(self._records.describe()["cache_managers"])
        gaps = TRAFFIC.between_tokens.since(before[0])
        self.history.append(
            {
                "time": round(time.time(), 3),
                **_rates(before, self._marks[-1], self.replica_totals.sums),
                **self._records.load(),
                "first_token_s": _quantile(TRAFFIC.first_token.since(before[0]), 0.5),
                "between_tokens_s": _quantile(gaps, 0.5),
                "longest_gap_s": _quantile(gaps, 1),
                "fill": {tier: _share(each, "used_blocks", "cached_blocks") for tier, each in pools.items()},
                "used": {tier: _share(each, "used_blocks") for tier, each in pools.items()},
            }
        )

    def snapshot(self, state: str) -> Json:
        self._count()
        now, parts = time.monotonic(), self._records.describe()
        pools = _pools_by_tier(parts["cache_managers"])
        dropped_by_managers = sum(each["dropped_frames"] for each in self.manager_totals.sums.values())
        keepers = self.replica_totals, self.manager_totals
        launcher = {"pid": os.getpid(), "node": self._records.hosts.own.name, "uptime_s": round(now - self._began, 1)}
        return {
            "state": state,
            "model": self._records.config.model_names[0],
            "version": VERSION,
            "weights": self.weights,
            "quantization": self.quantization,
            "time": round(time.time(), 3),
            "launcher": launcher | vars(self._vitals),
            **parts,
            "replicas": [replica | self._replica(replica["name"], parts) for replica in parts["replicas"]],
            "restarts": sum(each["restarts"] for totals in keepers for each in totals.sums.values()),
            "dropped_frames": self._records.hosts.dropped_frames + dropped_by_managers,
            "dropped_log_lines": dropped_lines(),
            "tiers": self._tiers(pools),
            "requests": self._requests(),
            "latency": {
                "window_s": LATENCY_WINDOW_S,
                "first_token_s": _percentiles(TRAFFIC.first_token.since(now - LATENCY_WINDOW_S)),
                "between_tokens_s": _percentiles(TRAFFIC.between_tokens.since(now - LATENCY_WINDOW_S)),
            },
            "events": self.logbook.events(),
        }

    def _count(self) -> None:
        self.replica_totals.update(self._records.replica_counts())
        self.manager_totals.update(self._records.manager_counts())
        self.tier_totals.update(self._records.tier_counts())

    def _replica(self, name: str, parts: Json) -> Json:
        first, last = self._marks[0], self._marks[-1]
        pools = [pool for pool in _pools_by_tier(parts["cache_managers"]).get("device", []) if pool["replica"] == name]
        steps, busy_s = (_growth(first, last, [name], count) for count in ("steps", "step_s"))
        return {
            **_rates(first, last, [name]),
            "step_s": round(busy_s / steps, 6) if steps else None,
            "cache_fill": _share(pools, "used_blocks", "cached_blocks"),
            "cache_used": _share(pools, "used_blocks"),
            **{count: self.replica_totals.sums[name][count] for count in _SHOWN_COUNTS},
        }

    def _tiers(self, pools: dict[str, list[Json]]) -> list[Json]:
        has_peers, has_store = len(self._records.supervisor.managers) > 1, self._records.config.kvcache_storage_backend
        exists = {"device": True, "host": "host" in pools, "peer": has_peers, "store": bool(has_store)}
        return [self._tier(tier, pools.get(tier, [])) for tier in exists if exists[tier]]

    def _tier(self, tier: str, pools: list[Json]) -> Json:
        sums = [each for (_, name), each in self.tier_totals.sums.items() if name == tier]
        counts = {count: sum(each[count] for each in sums) for count in TIER_COUNTS}
        return {
            "tier": tier,
            "bytes": sum(pool["bytes"] for pool in pools) or None,
            "fill": _share(pools, "used_blocks", "cached_blocks"),
            "used": _share(pools, "used_blocks"),
            "hit_rate": _ratio(counts["hit_tokens"], counts["asked_tokens"]),
            **counts,
        }

    def _requests(self) -> Json:
        sums = self.replica_totals.sums
        return {
            **self._records.load(),
            **TRAFFIC.outcomes,
            **{count: sum(each[count] for each in sums.values()) for count in _SHOWN_COUNTS},
            "prompt_tokens": TRAFFIC.prompt_tokens.total(),
            "cached_tokens": TRAFFIC.cached_tokens.total(),
            "completion_tokens": TRAFFIC.generated_tokens.total(),
            **_rates(self._marks[0], self._marks[-1], sums),
        }


def _growth(first: Mark, last: Mark, replicas: Iterable[str], count: str) -> float:
    none = Counter[str]()
    return sum(last[1].get(name, none)[count] - first[1].get(name, none)[count] for name in replicas)


def _rates(first: Mark, last: Mark, replicas: Iterable[str]) -> dict[str, float]:
    seconds = last[0] - first[0] or 1
    names = {"tokens_per_s": "generated_tokens", "prompt_tokens_per_s": "computed_prompt_tokens"}
    return {rate: round(_growth(first, last, replicas, count) / seconds, 1) for rate, count in names.items()}


def _pools_by_tier(managers: list[Json]) -> dict[str, list[Json]]:
    pools: dict[str, list[Json]] = {}
    for manager in managers:
        for pool in manager["pools"]:
            if pool["tier"] in TIERS:
                pools.setdefault(pool["tier"], []).append(pool)
    return pools


def _share(pools: list[Json], *kinds: str) -> float | None:
    return _ratio(sum(pool[kind] for pool in pools for kind in kinds), sum(pool["blocks"] for pool in pools))


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


def _quantile(ordered: list[float], share: float) -> float | None:
    return round(ordered[min(int(len(ordered) * share), len(ordered) - 1)], 6) if ordered else None


def _percentiles(ordered: list[float]) -> dict[str, Any] | None:
    return {f"p{percent}": _quantile(ordered, percent / 100) for percent in (50, 90, 99)} if ordered else None
