"""Rates and percentiles of a run."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from launcher.cli.bench.stream import Stream

_PERCENTS = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_LATENCIES = {"first_token_ms": "first token", "between_tokens_ms": "between tokens", "request_ms": "whole request"}
_MOST_ERRORS_SHOWN = 5


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is always one of the values."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def summarize(streams: Sequence[Stream]) -> dict[str, Any]:
    """Failed requests add to the time, but not to the tokens or the latencies."""
    good = [stream for stream in streams if not stream.error]
    seconds = max(stream.ended for stream in streams) - min(stream.sent for stream in streams)
    prompt_tokens = sum(stream.prompt_tokens or 0 for stream in good)
    output_tokens = sum(stream.output_tokens or len(stream.arrivals) for stream in good)
    return {
        "seconds": round(seconds, 3),
        "completed": len(good),
        "failed": len(streams) - len(good),
        "errors": dict(Counter(stream.error for stream in streams if stream.error).most_common()),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(stream.cached_tokens or 0 for stream in good),
        "output_tokens": output_tokens,
        "requests_per_s": round(len(good) / seconds, 3),
        "prompt_tokens_per_s": round(prompt_tokens / seconds, 2),
        "output_tokens_per_s": round(output_tokens / seconds, 2),
        "first_token_ms": _spread([stream.first_token_s for stream in good]),
        "between_tokens_ms": _spread([gap for stream in good for gap in stream.gaps_s]),
        "request_ms": _spread([stream.ended - stream.sent for stream in good]),
    }


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    figures = {"mean": statistics.fmean(seconds)} | {name: percentile(seconds, at) for name, at in _PERCENTS.items()}
    return {name: round(1000 * value, 2) for name, value in figures.items()}


def format_summary(summary: dict[str, Any]) -> str:
    lines = [
        "{completed:,} requests completed and {failed:,} failed in {seconds:,.1f} s: {requests_per_s:,.2f} a second",
        "",
        "output {output_tokens_per_s:12,.1f} tokens/s  ({output_tokens:,} in all)",
        "prompt {prompt_tokens_per_s:12,.1f} tokens/s  ({prompt_tokens:,} in all, {cached_tokens:,} cached)",
        "",
    ]
    lines = [line.format_map(summary) for line in lines]
    lines.append(f"{'ms':14}" + "".join(f"{name:>11}" for name in ("mean", *_PERCENTS)))
    for key, label in _LATENCIES.items():
        if summary[key]:
            lines.append(f"{label:14}" + "".join(f"{value:11,.1f}" for value in summary[key].values()))
    lines += [f"{count:,} failed: {error}" for error, count in list(summary["errors"].items())[:_MOST_ERRORS_SHOWN]]
    return "\n".join(lines)
