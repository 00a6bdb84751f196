"""Time to the first token of a 4,000-token prompt from each tier, and what writing through to a store costs."""

import argparse
import os
import signal
import statistics
import tempfile

from common import Paddock, fresh_prompt, print_machine, wait_until

PREFIX_TOKENS = 4000


def report(tier, computed, found):
    assert found.cached_tokens == PREFIX_TOKENS // 64 * 64, f"{found.cached_tokens} tokens came from {tier}"
    ratio = computed.first_token_s / found.first_token_s
    print(
        f"{tier:10} {1000 * found.first_token_s:6.0f} ms against {computed.first_token_s:.1f} s: {ratio:.0f}x",
        flush=True,
    )


def host_pool():
    prompt = fresh_prompt(PREFIX_TOKENS)
    with Paddock("--no-spares --max-model-len 4096 --num-gpu-blocks-override 64 --swap-space 1") as server:
        server.complete(fresh_prompt(8), 1)
        computed = server.complete(prompt, 1)
        server.complete(fresh_prompt(4090), 1)  # evicts it
        report("host pool", computed, server.complete(prompt, 1))


def sibling():
    """Each replica has half the cores. The request goes to the second while the first is restarting."""
    prompt = fresh_prompt(PREFIX_TOKENS)
    with Paddock("--data-parallel-size 2") as server:
        server.settle()
        computed = server.complete(prompt, 1)
        server.complete(fresh_prompt(8), 1)
        status = server.status()
        os.kill(status["spares"][0]["pid"], signal.SIGSTOP)
        os.kill(max(status["workers"], key=lambda worker: worker["computed_prompt_tokens"])["pid"], signal.SIGKILL)
        wait_until(lambda: server.status()["state"] == "degraded")
        report("sibling", computed, server.complete(prompt, 1))


def store(backend, url):
    prompt, flags = fresh_prompt(PREFIX_TOKENS), f"--kvcache-storage-backend {backend} --kvcache-storage-url {url}"
    streams = []
    for _ in range(2):
        with Paddock(f"--no-spares {flags}") as server:
            wait_until(lambda: server.status()["cache_managers"][0]["store"]["state"] == "up")
            server.complete(fresh_prompt(8), 1)
            streams.append(server.complete(prompt, 1))
    report(backend, *streams)


def write_through(folder):
    flags = f"--no-spares --kvcache-storage-backend file --kvcache-storage-url {folder}"
    with Paddock("--no-spares") as without, Paddock(flags) as with_store:
        rates = {without: [], with_store: []}
        for server in (without, with_store, with_store, without, without, with_store):
            rates[server].append(server.run_workload("batch"))
    plain, writing = map(statistics.median, rates.values())
    print(f"batch: {plain:.1f} tokens/s, and {writing:.1f} writing through: {100 * (1 - writing / plain):.1f}% less")
    print("each run:", [[round(rate) for rate in each] for each in rates.values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", nargs=2, action="append", default=[], metavar=("BACKEND", "URL"))
    arguments = parser.parse_args()
    print_machine()
    host_pool()
    sibling()
    with tempfile.TemporaryDirectory() as folder:
        for backend, url in [("file", folder), *arguments.store]:
            store(backend, url)
        write_through(folder)


if __name__ == "__main__":
    main()
