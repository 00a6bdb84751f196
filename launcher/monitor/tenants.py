"""Each tenant's part of the snapshot."""

from collections.abc import Mapping

from launcher.monitor.totals import Totals
from launcher.protocol.events import OUTCOMES, Json
from launcher.protocol.tenants import Tenant

_COUNTS = (*OUTCOMES, "refused", "preemptions", "prompt_tokens", "cached_tokens", "completion_tokens")


def describe_tenants(tenants: list[Tenant], loads: Json, totals: Totals) -> list[Json]:
    """Those that have a key, and then any other that has had a request. `loads` is from the controller's view."""
    known, sums = {tenant.name: tenant for tenant in tenants}, totals.by_subject["tenant"]
    return [
        {
            "name": name,
            "weight": known[name].weight if name in known else None,
            "max_concurrency": known[name].max_concurrency if name in known else None,
            **loads.get(name, {"running": 0, "waiting": 0}),
            **{count: sums[name][count] for count in _COUNTS},
            "mean_first_token_s": _mean(totals.by_subject["tenant_first_token"][name]),
            "mean_whole_s": _mean(totals.by_subject["tenant_whole"][name]),
        }
        for name in dict.fromkeys([*known, *sums, *loads])
        if name
    ]


def _mean(histogram: Mapping[str, float]) -> float | None:
    count = sum(each for bucket, each in histogram.items() if bucket != "sum")
    return round(histogram["sum"] / count, 6) if count else None
