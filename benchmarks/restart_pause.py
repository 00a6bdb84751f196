"""The longest pause that a stream sees when the only worker is killed, against a cold start."""

import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from common import ECHO, Server, fresh_prompt, make_parser, serve, spread, start, wait_until

from launcher.cli.bench.stream import Stream


def stream_through_a_kill(server, prompt, pid, max_tokens):
    stream = Stream()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(server.complete, prompt, max_tokens, stream)
        wait_until(lambda: len(stream.arrivals) >= 5 or future.done())
        os.kill(pid, signal.SIGKILL)
        return stream, time.perf_counter(), future.exception()


def measure_paddock(arguments, context):
    """Each kill is the first of its cluster, so that none is backed off."""
    with serve(arguments) as server:
        server.complete(fresh_prompt(8), 1)
        cold_start = time.perf_counter() - server.started
        server.settle()
        pid = server.status()["workers"][0]["pid"]
        stream, _, error = stream_through_a_kill(server, fresh_prompt(context), pid, 64)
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
    parser = make_parser(__doc__)
    parser.add_argument("--kills", type=int, default=7, help="at each context")
    parser.add_argument("--contexts", type=int, nargs="+", default=[100, 4000], metavar="TOKENS")
    parser.add_argument("--peer", metavar="COMMAND", help="serves the model as `peer` on {port}")
    arguments = start(parser, flags=ECHO, kills=1, contexts=[100])
    runs = {context: [] for context in arguments.contexts}
    for _ in range(arguments.kills):
        for context, results in runs.items():
            results.append(measure_paddock(arguments, context))
    cold_starts = [cold_start for results in runs.values() for cold_start, _, _ in results]
    print(f"cold start, to the first answer: {spread(cold_starts, '.2f', ' s')}")
    for context, results in runs.items():
        pauses, gaps = [1000 * pause for _, pause, _ in results], [1000 * gap for _, _, gap in results]
        print(f"{context} tokens: pause {spread(pauses, '.0f', ' ms')}; a usual gap {spread(gaps, '.1f', ' ms')}")
    if arguments.peer:
        measure_peer(arguments.peer)


if __name__ == "__main__":
    main()
