"""Time to the first token of a 4,000-token prompt from each tier, and what writing through to a store costs."""

import os
import signal
import statistics
import tempfile

from common import ECHO, fresh_prompt, make_parser, serve, spread, start, wait_until

PREFIX_TOKENS = 4000


def make_prompts(arguments):
    return [fresh_prompt(PREFIX_TOKENS) for _ in range(arguments.rounds)]


def report(tier, computed, found):
    """The last two are lists of streams."""
    for stream in found:
        assert stream.cached_tokens == PREFIX_TOKENS // 64 * 64, f"{stream.cached_tokens} tokens came from {tier}"
    computed_ms, found_ms = ([1000 * stream.first_token_s for stream in streams] for streams in (computed, found))
    ratio = statistics.median(computed_ms) / statistics.median(found_ms)
    against = spread(computed_ms, ".0f", " ms")
    print(f"{tier:10} {spread(found_ms, '.0f', ' ms')} against {against}: {ratio:.0f}x", flush=True)


def host_pool(arguments):
    """The device pool holds one prompt, so each evicts the one before it."""
    prompts = make_prompts(arguments)
    with serve(arguments, "--no-spares --max-model-len 4096 --num-gpu-blocks-override 64 --swap-space 1") as server:
        server.complete(fresh_prompt(8), 1)
        computed = [server.complete(prompt, 1) for prompt in prompts]
        server.complete(fresh_prompt(4090), 1)
        report("host pool", computed, [server.complete(prompt, 1) for prompt in prompts])


def sibling(arguments):
    """Each replica has half the cores. The request goes to the second while the first is restarting."""
    computed, found = [], []
    for prompt in make_prompts(arguments):
        with serve(arguments, "--data-parallel-size 2") as server:
            server.settle()
            computed.append(server.complete(prompt, 1))
            server.complete(fresh_prompt(8), 1)
            status = server.status()
            os.kill(status["spares"][0]["pid"], signal.SIGSTOP)
            os.kill(max(status["workers"], key=lambda worker: worker["computed_prompt_tokens"])["pid"], signal.SIGKILL)
            wait_until(lambda: server.status()["state"] == "degraded")
            found.append(server.complete(prompt, 1))
    report("sibling", computed, found)


def store(arguments, backend, url):
    """One cluster computes the prompts, and the next finds them."""
    prompts, flags = make_prompts(arguments), f"--kvcache-storage-backend {backend} --kvcache-storage-url {url}"
    streams = []
    for _ in range(2):
        with serve(arguments, f"--no-spares {flags}") as server:
            wait_until(lambda: server.status()["cache_managers"][0]["store"]["state"] == "up")
            server.complete(fresh_prompt(8), 1)
            streams.append([server.complete(prompt, 1) for prompt in prompts])
    report(backend, *streams)


def stores(arguments):
    with tempfile.TemporaryDirectory() as folder:
        for backend, url in [("file", folder), *arguments.store]:
            store(arguments, backend, url)


def write_through(arguments):
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(arguments, "--no-spares") as without,
        serve(arguments, f"--no-spares --kvcache-storage-backend file --kvcache-storage-url {folder}") as with_store,
    ):
        rates, turns = {without: [], with_store: []}, [without, with_store]
        for _ in range(arguments.rounds):
            for server in turns:
                rates[server].append(server.run_workload("batch", requests=arguments.requests))
            turns.reverse()  # Each goes first in turn, so that a steady drift cancels.
    loss = 1 - statistics.median(rates[with_store]) / statistics.median(rates[without])
    plain, writing = (spread(each, ".0f", " tokens/s") for each in rates.values())
    print(f"batch: {plain}, and {writing} writing through: {loss:.1%} less")


def main():
    parts = {"host": host_pool, "sibling": sibling, "stores": stores, "writing": write_through}
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--store", nargs=2, action="append", default=[], metavar=("BACKEND", "URL"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=32, help="in each run of `batch`")
    arguments = start(parser, flags=ECHO, rounds=1, requests=2)
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
