"""The longest pause that a stream sees when the only worker is killed, against a cold start."""

import argparse
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from common import Paddock, Server, fresh_prompt, print_machine, wait_until

from launcher.cli.bench.stream import Stream

KILLS = 9


def stream_through_a_kill(server, prompt, pid, max_tokens):
    stream = Stream()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(server.complete, prompt, max_tokens, stream)
        wait_until(lambda: len(stream.arrivals) >= 5 or future.done())
        os.kill(pid, signal.SIGKILL)
        return stream, time.perf_counter(), future.exception()


def measure_paddock(prompt):
    """Each kill is the first of its cluster, so that none is backed off."""
    with Paddock() as server:
        server.complete(fresh_prompt(8), 1)
        cold_start = time.perf_counter() - server.started
        server.settle()
        stream, _, error = stream_through_a_kill(server, prompt, server.status()["workers"][0]["pid"], 24)
        if error:
            raise error
        return cold_start, max(stream.gaps_s), statistics.median(stream.gaps_s)


def measure_peer(command):
    with Server(command) as server:
        server.complete(fresh_prompt(8), 1)
        worker = max(server.processes(), key=lambda process: process.memory_info().rss)
        name = worker.name()
        stream, killed, error = stream_through_a_kill(server, fresh_prompt(100), worker.pid, 400)
        outcome = f"failed ({error})" if error else "finished"
        print(f"peer, {name} killed: the stream {outcome} {time.perf_counter() - killed:.1f} s later")
        wait_until(lambda: server.process.poll() is not None or time.perf_counter() > killed + 30)
        print(f"{len(stream.arrivals)} chunks; {time.perf_counter() - killed:.0f} s on, exit {server.process.poll()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="COMMAND", help="serves the model as `peer` on {port}")
    arguments = parser.parse_args()
    print_machine()
    runs = {100: [], 4000: []}
    for _ in range(KILLS):
        for context, results in runs.items():
            results.append(measure_paddock(fresh_prompt(context)))
    cold_start = statistics.median(result[0] for results in runs.values() for result in results)
    print(f"cold start, to the first answer: {cold_start:.2f} s")
    pauses = {}
    for context, results in runs.items():
        _, pauses[context], step = map(statistics.median, zip(*results, strict=True))
        print(
            f"{context} tokens: pause {1000 * pauses[context]:.0f} ms, {pauses[context] / cold_start:.3f} of that"
            f" (worst {1000 * max(result[1] for result in results):.0f} ms; a usual gap is {1000 * step:.0f} ms)"
        )
    print(f"4000 against 100 tokens: {pauses[4000] / pauses[100]:.2f}x", flush=True)
    if arguments.peer:
        measure_peer(arguments.peer)


if __name__ == "__main__":
    main()
