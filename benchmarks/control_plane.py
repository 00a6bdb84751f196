"""How soon a killed controller or front end is back, and what those processes cost a cluster of one worker."""

import os
import signal
import statistics
import time

from common import ECHO, fresh_prompt, make_parser, serve, spread, start, wait_until
from restart_pause import stream_through_a_kill


def measure(server):
    server.complete(fresh_prompt(8), 1)
    figures = {"from the command to the first answer, s": time.perf_counter() - server.started}
    server.settle()
    figures["one stream, tokens/s"] = 1 / statistics.mean(server.complete(fresh_prompt(32), 128).gaps_s)
    status = server.status()
    pids = {
        "launcher": status["launcher"]["pid"],
        "front end": status["front_ends"][0]["pid"],
        "controller": status["controller"]["pid"],
        "spare controller": status["controller"]["spare"]["pid"],
        "cache manager": status["cache_managers"][0]["pid"],
        "spare worker": status["spares"][0]["pid"],
    }
    pss_mib = {process.pid: process.memory_full_info().pss / 2**20 for process in server.processes()}
    figures["PSS of all processes, MiB"] = sum(pss_mib.values())
    figures |= {f"PSS of the {name}, MiB": pss_mib[pid] for name, pid in pids.items()}

    stream, _, error = stream_through_a_kill(server, fresh_prompt(100), pids["controller"], 200)
    if error:
        raise error
    figures["a stream's pause after a kill of the controller, s"] = max(stream.gaps_s)

    server.settle()
    front_end = server.front_end()
    os.kill(front_end.pid, signal.SIGKILL)
    killed = time.perf_counter()
    wait_until(lambda: not front_end.is_running())
    server.complete(fresh_prompt(8), 1)
    return figures | {"from a kill of the only front end to a new request's token, s": time.perf_counter() - killed}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each has a new cluster")
    arguments, rounds = start(parser, flags=ECHO, rounds=1), []
    for _ in range(arguments.rounds):
        with serve(arguments) as server:
            rounds.append(measure(server))
    for name in rounds[0]:
        print(f"{name}: {spread([figures[name] for figures in rounds], '.2f')}")


if __name__ == "__main__":
    main()
