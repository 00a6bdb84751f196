"""Steady streams with long prompts arriving among them: one prefill and one decode replica, against two mixed."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from common import ECHO, fresh_prompt, make_parser, serve, spread, start, wait_until

from launcher.cli.bench.report import percentile
from launcher.cli.bench.stream import Stream

STREAMS, STREAM_TOKENS, LONG_PROMPT = 4, 400, 2000
SPLIT, MIXED = "--no-spares --prefill 1 --decode 1", "--no-spares --data-parallel-size 2"


def interference(server):
    """One long prompt follows another for as long as the streams last, or until there have been four."""
    streams, prompts = [Stream() for _ in range(STREAMS)], []
    with ThreadPoolExecutor(STREAMS) as pool:
        futures = [pool.submit(server.complete, fresh_prompt(16), STREAM_TOKENS, stream) for stream in streams]
        wait_until(lambda: all(stream.arrivals for stream in streams))
        began = max(stream.arrivals[0] for stream in streams)
        while not prompts or (len(prompts) < 4 and not all(future.done() for future in futures)):
            prompts.append(server.complete(fresh_prompt(LONG_PROMPT), 1))
        end = min(time.perf_counter(), max(stream.arrivals[-1] for stream in streams))
    for future in futures:
        future.result()
    gaps = [b - a for stream in streams for a, b in pairwise(stream.arrivals) if began <= b <= end]
    return {
        "gap between tokens, 99th percentile, ms": 1000 * percentile(gaps, 99),
        "gap between tokens, median, ms": 1000 * percentile(gaps, 50),
        "streamed tokens/s": len(gaps) / (end - began),
        "a long prompt's first token, ms": 1000 * statistics.median(prompt.first_token_s for prompt in prompts),
    }


def hand_off(server):
    """On an idle cluster. The gap after the first token holds what is left of the hand-off."""
    figures = {}
    for length, repeats in ((8, 3), (16, 3), (32, 3), (LONG_PROMPT, 1)):
        streams = [server.complete(fresh_prompt(length), 4) for _ in range(repeats)]
        figures[f"idle, {length} tokens: first token, ms"] = 1000 * statistics.median(s.first_token_s for s in streams)
        figures[f"idle, {length} tokens: the next gap, ms"] = 1000 * statistics.median(s.gaps_s[0] for s in streams)
    return figures


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the two clusters take turns")
    parser.add_argument("--requests", type=int, default=32, help="in each run of `batch`")
    arguments = start(parser, flags=ECHO, rounds=1, requests=2)
    with serve(arguments, f"{SPLIT} --min-remote-prefill-tokens 0") as split, serve(arguments, MIXED) as mixed:
        rounds = {split: [], mixed: []}
        for _ in range(arguments.rounds):
            for server, own in rounds.items():
                batch = {"`batch`, tokens/s": server.run_workload("batch", requests=arguments.requests)}
                own.append(interference(server) | hand_off(server) | batch)
    print(f"{'':42}{'1 prefill and 1 decode':>32}{'2 mixed':>32}")
    for name in rounds[split][0]:
        cells = (spread([figures[name] for figures in own], ".1f") for own in rounds.values())
        print(f"{name:42}" + "".join(f"{cell:>32}" for cell in cells))


if __name__ == "__main__":
    main()
