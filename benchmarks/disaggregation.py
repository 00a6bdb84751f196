"""Steady streams with long prompts arriving among them: one prefill and one decode replica, against two mixed."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from common import Paddock, fresh_prompt, print_machine, wait_until

from launcher.cli.bench.report import percentile
from launcher.cli.bench.stream import Stream

STREAMS, STREAM_TOKENS, LONG_PROMPT = 4, 400, 2000
SPLIT, MIXED = "--no-spares --prefill 1 --decode 1", "--no-spares --data-parallel-size 2"


def interference(name, server):
    """One long prompt follows another for as long as the streams last, or until there have been four."""
    streams, prompts = [Stream() for _ in range(STREAMS)], []
    with ThreadPoolExecutor(STREAMS) as pool:
        futures = [pool.submit(server.complete, fresh_prompt(16), STREAM_TOKENS, stream) for stream in streams]
        wait_until(lambda: all(stream.arrivals for stream in streams))
        start = time.perf_counter()
        while len(prompts) < 4 and not all(future.done() for future in futures):
            prompts.append(server.complete(fresh_prompt(LONG_PROMPT), 1))
        end = min(time.perf_counter(), max(stream.arrivals[-1] for stream in streams))
    for future in futures:
        future.result()
    gaps = [b - a for stream in streams for a, b in pairwise(stream.arrivals) if start <= b <= end]
    first_token = statistics.median(prompt.first_token_s for prompt in prompts)
    print(
        f"{name}: gap p50 {1000 * percentile(gaps, 50):.0f} ms, p99 {1000 * percentile(gaps, 99):.0f} ms; "
        f"{len(gaps) / (end - start):.0f} streamed tokens/s; a long prompt's first token in {first_token:.1f} s",
        flush=True,
    )
    return percentile(gaps, 99)


def second_token_s(server, length, repeats):
    """Medians of the time to the first token, and of the gap after it, which holds the hand-off."""
    streams = [server.complete(fresh_prompt(length), 4) for _ in range(repeats)]
    first = statistics.median(stream.first_token_s for stream in streams)
    return first, statistics.median(stream.arrivals[1] - stream.arrivals[0] for stream in streams)


def main():
    print_machine()
    with Paddock(f"{SPLIT} --min-remote-prefill-tokens 0") as split, Paddock(MIXED) as mixed:
        print(f"p99 under 1+1 is {interference('1+1', split) / interference('2 mixed', mixed):.3f} of mixed")
        for length, repeats in ((4, 9), (8, 9), (16, 9), (32, 9), (64, 9), (LONG_PROMPT, 2)):
            first, gap = second_token_s(split, length, repeats)
            local_first, local_gap = second_token_s(mixed, length, repeats)
            print(
                f"{length:4} tokens: first token {1000 * first:.0f} ms, against {1000 * local_first:.0f} ms in place; "
                f"next {1000 * gap:.0f} ms, against {1000 * local_gap:.0f} ms: "
                f"the hand-off adds {100 * (gap - local_gap) / first:.1f}% to the prefill",
                flush=True,
            )
        for name, server in (("1+1", split), ("2 mixed", mixed)):
            print(f"{name}: batch {server.run_workload('batch'):.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
