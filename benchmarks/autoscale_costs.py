"""What the real model's steps cost on one core, and how long a change of roles takes, for autoscale.py."""

import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from common import ECHO, PADDOCK, fresh_prompt, make_parser, serve, spread, start, wait_until

from launcher.cli.bench.stream import Stream

SHORT, MIDDLE, LONG, BATCH = 8, 256, 2048, 32  # Prompts of the first length stay on decode.


def gap_s(streams):
    return statistics.median(b - a for stream in streams for a, b in pairwise(stream.arrivals[4:]))


def measure_steps(server):
    server.complete(fresh_prompt(64), 8)
    alone = gap_s([server.complete(fresh_prompt(SHORT), 40)])
    middle = statistics.median(server.complete(fresh_prompt(MIDDLE), 1).first_token_s for _ in range(3))
    long = server.complete(fresh_prompt(LONG), 40)
    with ThreadPoolExecutor(BATCH) as pool:
        together = gap_s(list(pool.map(lambda _: server.complete(fresh_prompt(SHORT), 40), range(BATCH))))
    row_s = (together - alone) / (BATCH - 1)
    # A prompt's token attends to half of the prompt, on average.
    prompt_context_s = (long.first_token_s / LONG - middle / MIDDLE) / ((LONG - MIDDLE) / 2)
    return {
        "step_s": alone - row_s,
        "row_s": row_s,
        "context_s": (gap_s([long]) - alone) / (LONG - SHORT),
        "prompt_token_s": (middle - alone) / MIDDLE - prompt_context_s * MIDDLE / 2,
        "prompt_context_s": prompt_context_s,
    }


def scale(server, prefill, decode):
    """The seconds that it takes with streams open, the command's own start included."""
    server.settle()
    streams = [Stream() for _ in range(4)]
    with ThreadPoolExecutor(len(streams)) as pool:
        futures = [pool.submit(server.complete, fresh_prompt(SHORT), 100, stream) for stream in streams]
        wait_until(lambda: all(stream.arrivals for stream in streams))
        began = time.perf_counter()
        command = f"{PADDOCK} scale --url {server.url} --prefill {prefill} --decode {decode}"
        subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
        took = time.perf_counter() - began
    for future in futures:
        future.result()
    return took


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = start(parser, flags=ECHO, rounds=1)
    with serve(arguments, "--prefill 2 --decode 1 --max-model-len 4096 --num-gpu-blocks-override 128") as server:
        server.settle()
        rounds = [measure_steps(server) for _ in range(arguments.rounds)]
        for name in rounds[0]:
            print(f"{name}: {spread([costs[name] for costs in rounds], '.3g')}", flush=True)
        changes = [scale(server, *split) for split in [(1, 2), (2, 1)] * arguments.rounds]
    print(f"a change of roles: {spread(changes, '.1f', ' s')}")


if __name__ == "__main__":
    main()
