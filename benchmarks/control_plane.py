"""How soon a killed controller or front end is back, and what those processes cost a cluster of one worker."""

import argparse
import os
import signal
import statistics
import time

from common import MODEL, PADDOCK, Paddock, Server, fresh_prompt, print_machine, wait_until
from restart_pause import stream_through_a_kill

FLAGS = """--served-model-name peer --port {port} --speculative-config '{"method": "none"}'"""
SETTLE_S = 4  # for the spares' imports


def costs(paddock):
    """Seconds to the first answer, one stream's tokens a second, and the MB of all processes."""
    with Server(f"{paddock} serve {MODEL} {FLAGS}") as server:
        server.complete(fresh_prompt(8), 1)
        start_s = time.perf_counter() - server.started
        time.sleep(SETTLE_S)
        gaps = [gap for _ in range(2) for gap in server.complete(fresh_prompt(32), 128).gaps_s]
        return start_s, 1 / statistics.mean(gaps), sum(each.memory_full_info().pss for each in server.processes()) / 1e6


def recoveries(server):
    """A stream's pause after a kill of the controller, and the time to a token after a kill of the only front end."""
    wait_until(lambda: (server.status()["controller"]["spare"] or {}).get("state") == "ready")
    stream, _, error = stream_through_a_kill(server, fresh_prompt(100), server.status()["controller"]["pid"], 24)
    if error:
        raise error
    wait_until(lambda: (server.status()["controller"]["spare"] or {}).get("state") == "ready")
    front_end = server.front_end()
    os.kill(front_end.pid, signal.SIGKILL)
    killed = time.perf_counter()
    wait_until(lambda: not front_end.is_running())
    server.complete(fresh_prompt(8), 1)
    return max(stream.gaps_s), time.perf_counter() - killed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMAND", help="the `paddock` of another version")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_machine()
    with Paddock() as server:
        times = zip(*(recoveries(server) for _ in range(arguments.rounds)), strict=True)
    for name, each in zip(
        ("pause after a kill of the controller", "first token after one of the front end"), times, strict=True
    ):
        print(f"{name}: {statistics.median(each):.2f} s (worst {max(each):.2f} s)", flush=True)
    commands = list(filter(None, [PADDOCK, arguments.against]))
    rounds = [[costs(command) for command in commands] for _ in range(arguments.rounds)]
    for index, name in enumerate(("seconds to the first answer", "tokens a second", "MB")):
        by_command = [[each[index] for each in results] for results in zip(*rounds, strict=True)]
        figures = [f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in by_command]
        print(f"{name}: {', against '.join(figures)}")


if __name__ == "__main__":
    main()
