"""The snapshot and the totals behind it, as Prometheus metrics.

A replica that has left keeps its counters, so their sums never go back. Its name is the next one to be used again.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from launcher.protocol.events import BOUNDS_S, OUTCOMES, Counts, Json

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "paddock:"
_STATES = ("starting", "ready", "degraded", "draining")
_AUTOSCALE_GAUGES = {
    "desired_replicas": ("desired", "Replicas that the role should have for its load, under --autoscale."),
    "replica_demand": ("demand", "Replicas that the role's load would keep fully busy, under --autoscale."),
}
_REPLICA_GAUGES = {
    "num_requests_running": ("running", "Requests that the replica is computing."),
    "num_requests_waiting": ("waiting", "Requests that wait on the replica, for blocks or for their prompt's KV."),
    "gpu_cache_usage_perc": ("cache_used", "Share of the replica's device pool that is under lease, from 0 to 1."),
}
_REPLICA_COUNTERS = {
    "computed_prompt_tokens": ("computed_prompt_tokens", "Tokens computed other than by decoding them."),
    "steps": ("steps", "Steps that the replica has run."),
    "step_seconds": ("step_s", "Time that those steps took."),
    "restarts": ("restarts", "Restarts of the replica, asked for or not."),
    "resumed_requests": ("resumed", "Requests that went on here after losing their worker."),
    "hand_offs": ("hand_offs", "Requests that came to the replica from a prefill replica."),
    "preemptions": ("preemptions", "Requests that gave way to others, for a slot or for blocks."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Tokens of drafts that the replica checked."),
    "spec_decode_num_accepted_tokens": ("kept_draft_tokens", "Tokens of drafts that were kept."),
}
_USAGE_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, as in the answers' usage."),
    "cached_prompt_tokens": ("cached_tokens", "Prompt tokens that no worker had to compute."),
    "generation_tokens": ("completion_tokens", "Completion tokens, as in the answers' usage."),
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("first_token", "From a request's acceptance to each choice's first token."),
    "time_per_output_token_seconds": ("between_tokens", "From one token of a choice to its next."),
    "e2e_request_latency_seconds": ("whole", "From a request's acceptance to its last token."),
}
_TENANT_GAUGES = {
    "num_requests_running": ("running", "The tenant's choices that a replica is computing."),
    "num_requests_waiting": ("waiting", "The tenant's choices that no replica is computing."),
    "weight": ("weight", "The tenant's weight."),
}
_TIER_COUNTERS = {
    "asked_tokens": "Tokens sought in the tier, because no nearer one had them.",
    "hit_tokens": "Tokens found in the tier.",
    "read_bytes": "Bytes copied out of the tier.",
    "written_bytes": "Bytes copied into the tier.",
}
_PROCESS_GAUGES = {
    "process_cpu_cores": ("cpu_percent", 0.01, "Cores that the process used in the last second."),
    "process_memory_bytes": ("memory_bytes", 1, "Memory of the process; a shared page is divided among its users."),
    "process_silent_seconds": ("silent_s", 1, "Time since the process last made progress."),
}
_CARD_GAUGES = {
    "card_memory_used_bytes": ("used_bytes", 1, "Memory in use on the card."),
    "card_memory_bytes": ("total_bytes", 1, "Memory that the card has."),
    "card_load_ratio": ("load_percent", 0.01, "Share of the time that the card was busy."),
}

Samples = Iterable[tuple[Mapping[str, str], float | None]]


def render(snapshot: Json, totals: Counts) -> bytes:
    return generate_latest(_Scrape(snapshot, totals))


class _Scrape(Collector):
    def __init__(self, snapshot: Json, totals: Counts) -> None:
        self._snapshot, self._totals = snapshot, totals

    def _sums(self, subject: str) -> dict[str, dict[str, float]]:
        return self._totals.get(subject, {})

    def collect(self) -> Iterable[Metric]:
        return [*self._cluster(), *self._replicas(), *self._tenants(), *self._cache(), *self._processes()]

    def _cluster(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        running = {"version": snapshot["version"], "weights": snapshot["weights"] or ""}
        yield _gauge("build_info", "Always 1. Its labels give Paddock's version and the weights.", [(running, 1)])
        states = [({"state": state}, state == snapshot["state"]) for state in _STATES]
        yield _gauge("cluster_state", "1 for the state that the cluster is in.", states)
        for name, text, value in (
            ("hosts", "Hosts in the cluster, the launcher's included.", len(snapshot["hosts"])),
            ("missing_replicas", "Replicas that wait for a host, since theirs was lost.", snapshot["missing_replicas"]),
            ("cluster_requests_waiting", "Requests that no replica is computing.", snapshot["requests"]["waiting"]),
        ):
            yield _gauge(name, text, [({}, value)])
        roles = snapshot["autoscale"]["roles"].items() if snapshot["autoscale"] else ()
        for name, (field, text) in _AUTOSCALE_GAUGES.items():
            yield _gauge(name, text, [({"role": role}, each[field]) for role, each in roles])
        yield _counter("dropped_frames", "Malformed frames from other hosts.", [({}, snapshot["dropped_frames"])])
        yield _counter("dropped_log_lines", "Lines that could not be written.", [({}, snapshot["dropped_log_lines"])])
        by_route = self._sums("replies").items()
        replies = [({"route": route, "status": status}, n) for route, sums in by_route for status, n in sums.items()]
        yield _counter("http_responses", "Replies, by the status with which they ended.", replies)
        outcomes = [({"outcome": outcome}, snapshot["requests"][outcome]) for outcome in OUTCOMES]
        yield _counter("requests", "Requests that were accepted and have ended.", outcomes)
        counts = {"died": 0, "hung": 0, "lost": 0} | self._sums("events").get("", {})  # An alert needs the zero.
        yield _counter("events", "Events of each kind.", [({"kind": kind}, count) for kind, count in counts.items()])
        for role, text in (("controller", "Restarts of the controller."), ("frontend", "Restarts of front ends.")):
            yield _counter(f"{role}_restarts", text, [({}, self._sums("service").get(role, {}).get("restarts", 0))])

    def _replicas(self) -> Iterator[Metric]:
        present = [(_labels(replica["name"]), replica) for replica in self._snapshot["replicas"]]
        ready = [(labels, replica["state"] == "ready") for labels, replica in present]
        yield _gauge("replica_ready", "1 while the replica takes requests.", ready)
        for name, (field, text) in _REPLICA_GAUGES.items():
            yield _gauge(name, text, [(labels, replica[field]) for labels, replica in present])
        totals = self._sums("replica")
        for name, (field, text) in (_REPLICA_COUNTERS | _USAGE_COUNTERS).items():
            yield _counter(name, text, [(_labels(each), totals[each].get(field, 0)) for each in totals])
        for name, (field, text) in _HISTOGRAMS.items():
            yield _histogram(name, text, [(_labels(each), self._sums(field).get(each, {})) for each in totals])

    def _tenants(self) -> Iterator[Metric]:
        tenants = [({"tenant": each["name"]}, each) for each in self._snapshot["tenants"]]
        for name, (field, text) in _TENANT_GAUGES.items():
            yield _gauge(f"tenant_{name}", text, [(labels, each[field]) for labels, each in tenants])
        for name, (field, text) in (_USAGE_COUNTERS | {"preemptions": _REPLICA_COUNTERS["preemptions"]}).items():
            yield _counter(f"tenant_{name}", text, [(labels, each[field]) for labels, each in tenants])
        outcomes = [(labels | {"outcome": n}, each[n]) for labels, each in tenants for n in (*OUTCOMES, "refused")]
        yield _counter("tenant_requests", "The tenant's requests that have ended, or that a limit refused.", outcomes)
        for name in ("time_to_first_token_seconds", "e2e_request_latency_seconds"):
            field, text = _HISTOGRAMS[name]
            sums = self._sums(f"tenant_{field}")
            yield _histogram(f"tenant_{name}", text, [(labels, sums.get(each["name"], {})) for labels, each in tenants])

    def _cache(self) -> Iterator[Metric]:
        managers = self._snapshot["cache_managers"]
        tiers = [
            (dict(zip(("role", "tier"), label.split(), strict=True)), sums)
            for label, sums in self._sums("tier").items()
        ]
        restarts = [({"role": role}, sums.get("restarts", 0)) for role, sums in self._sums("manager").items()]
        yield _counter("cache_manager_restarts", "Restarts of the role's cache managers.", restarts)
        stores = [(_place(each), each["store"]["state"] == "up") for each in managers if each["store"]]
        yield _gauge("store_up", "1 while the cache manager reaches the attention store.", stores)
        blocked = [(_place(each), len(each["blocked_links"])) for each in managers]
        yield _gauge("kv_links_blocked", "Replicas on other hosts whose KV does not reach the cache manager.", blocked)
        stuck = [(_place(each), each["stuck_copies"]) for each in managers]
        yield _gauge("cache_stuck_copies", "Copies that have stopped, and keep the cache manager from others.", stuck)
        fills = [({"tier": tier["tier"]}, tier["fill"]) for tier in self._snapshot["tiers"]]
        yield _gauge("cache_fill_ratio", "Share of the tier's blocks that are under lease or cached.", fills)
        for field, text in _TIER_COUNTERS.items():
            yield _counter(f"cache_{field}", text, [(labels, sums.get(field, 0)) for labels, sums in tiers])

    def _processes(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        launcher = snapshot["launcher"] | {"name": "launcher", "role": "launcher"}
        processes = [
            launcher,
            snapshot["controller"],
            *snapshot["front_ends"],
            *snapshot["cache_managers"],
            *snapshot["workers"],
        ]
        labelled = [(_place(each) | {"process": each["name"]}, each) for each in processes]
        cards = [
            ({"node": host["name"], "device": card["device"]}, card)
            for host in snapshot["hosts"]
            for card in host["cards"]
        ]
        for gauges, sources in ((_PROCESS_GAUGES, labelled), (_CARD_GAUGES, cards)):
            for name, (field, scale, text) in gauges.items():
                known = [(labels, each[field] * scale) for labels, each in sources if each.get(field) is not None]
                yield _gauge(name, text, known)


def _labels(replica: str) -> dict[str, str]:
    return {"role": replica.partition("-")[0], "replica": replica}


def _place(process: Json) -> dict[str, str]:
    return {"role": process["role"], "node": process["node"]}


def _gauge(name: str, text: str, samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(_PREFIX + name, text), "", samples)


def _counter(name: str, text: str, samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(_PREFIX + name, text), "_total", samples)


def _filled(metric: Metric, suffix: str, samples: Samples) -> Metric:
    """During an update a role has two cache managers on a host. A series may come only once, so the newer counts."""
    for labels, value in {tuple(labels.items()): value for labels, value in samples}.items():
        if value is not None:
            metric.add_sample(metric.name + suffix, dict(labels), value)
    return metric


def _histogram(name: str, text: str, histograms: list[tuple[dict[str, str], dict[str, float]]]) -> Metric:
    metric = HistogramMetricFamily(_PREFIX + name, text, labels=list(histograms[0][0]) if histograms else [])
    bounds = [*(str(float(bound)) for bound in BOUNDS_S), "+Inf"]
    for labels, histogram in histograms:
        buckets = list(
            zip(bounds, accumulate(histogram.get(str(bucket), 0) for bucket in range(len(bounds))), strict=True)
        )
        metric.add_metric(list(labels.values()), buckets, histogram.get("sum", 0))
    return metric
