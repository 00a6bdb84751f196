"""What one unit of work costs Paddock's own processes, at a usual size and at ten times that.

The runner is the echo example, which computes next to nothing. A ratio near 1 means no growth beyond the job's own.
"""

import os
import tempfile

from common import ECHO, make_parser, serve, start

FLAGS = f"{ECHO} --no-spares --block-size 16"


def cost(arguments, flags, *, requests, fill=None, is_full=lambda: True, per="completed", **load):
    """CPU seconds of all processes."""

    def cpu_s():
        return sum(sum(process.cpu_times()[:2]) for process in server.processes())

    with serve(arguments, f"{FLAGS} {flags}") as server:
        for _ in range(20):  # A store drops the writes that it cannot keep up with.
            server.bench("batch", **fill or {"output_tokens": 2})
            server.settle()
            if is_full():
                break
        assert is_full()
        before = cpu_s()
        summary = server.bench("batch", requests=round(requests * arguments.scale), **load)
        server.settle()
        return (cpu_s() - before) / summary[per]


def filling(blocks):
    return {"requests": blocks // 250 + 1, "concurrency": 2, "prompt_tokens": 4000, "output_tokens": 1}


def pool_blocks(arguments, size):
    flags = f"--num-gpu-blocks-override {size} --max-model-len 4096"
    return cost(arguments, flags, fill=filling(size), requests=800, output_tokens=4)


def waiting_requests(arguments, size):
    return cost(arguments, "--max-num-seqs 8", concurrency=size, requests=4000, prompt_tokens=16, output_tokens=2)


def open_streams(arguments, size):
    return cost(arguments, "--max-num-seqs 512", per="output_tokens", concurrency=size, requests=500, output_tokens=60)


def prompt_tokens(arguments, size):
    load = {"concurrency": 4, "requests": 800_000 // size, "prompt_tokens": size, "output_tokens": 1}
    return cost(arguments, "", per="prompt_tokens", **load)


def store_files(arguments, size):
    with tempfile.TemporaryDirectory() as folder:

        def is_full():
            return sum(len(names) for _, _, names in os.walk(folder)) >= size

        flags = f"--kvcache-storage-backend file --kvcache-storage-url {folder}"
        return cost(arguments, flags, fill=filling(size // 2), is_full=is_full, requests=200, output_tokens=4)


MEASURES = {  # Each has its usual size, and its unit of work.
    "pool": (pool_blocks, 4000, "request"),
    "waiting": (waiting_requests, 400, "request"),
    "streams": (open_streams, 50, "token"),
    "prompt": (prompt_tokens, 800, "prompt token"),
    "store": (store_files, 4000, "request"),
}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=MEASURES)
    parser.add_argument("--scale", type=float, default=1, help="of every size, and of the number of requests")
    arguments = start(parser, scale=0.07)
    for name in [arguments.only] if arguments.only else MEASURES:
        measure, usual_size, unit = MEASURES[name]
        size = round(usual_size * arguments.scale)
        small, large = measure(arguments, size), measure(arguments, 10 * size)
        print(
            f"{measure.__name__.replace('_', ' '):18}{size:6} -> {10 * size:6}: "
            f"{small * 1e6:8.1f} -> {large * 1e6:8.1f} us a {unit}, {large / small:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
