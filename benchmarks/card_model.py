"""A whole cluster on one card, with random weights, against the card's own ceilings measured in the same run.

python -m benchmarks.card_model
python -m benchmarks.card_model --shape qwen3-30b-a3b --layers 8 --quantization wint4
"""

import argparse
import math
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.common import Paddock, fresh_prompt, print_machine, wait_until
from benchmarks.shapes import SHAPES, write_random_model
from launcher.cli.bench.stream import Stream
from worker.models.decoder_plan import decoder_plan
from worker.models.plan import Matrices
from worker.models.schemes import with_quantization
from worker.models.spec import describe
from worker.ops.bfloat16 import narrow

PROMPT_TOKENS = 2048
ROUNDS = 5
KILLS = 3


def measure_ceilings(device, side):
    """Bytes a second, read and written, of a large elementwise op; and operations a second of a square matmul."""
    import paddle

    from worker.backend import use_device
    from worker.ops.upload import upload

    use_device(device)
    values = np.random.default_rng(0).standard_normal((side, side), np.float32)
    matrix, floats = upload(values if device == "cpu" else narrow(values)), upload(np.tile(values, (8, 1)))

    def seconds(work, repeats=20):
        times = []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            for _ in range(repeats):
                work()
            if device != "cpu":
                paddle.device.synchronize()
            times.append((time.perf_counter() - began) / repeats)
        return statistics.median(times)

    bandwidth = 2 * 4 * math.prod(floats.shape) / seconds(lambda: floats * 2.0)
    return bandwidth, 2 * side**3 / seconds(lambda: paddle.matmul(matrix, matrix, transpose_y=True))


def count_work(spec):
    """The bytes of weights that one stream's decode step reads, and the operations of one prompt."""
    step_bytes, operations, last = 0, 0, f"{spec.layers - 1}."
    for name, entry in decoder_plan(spec, 0, 1).items():
        if name == "embedding" and not spec.tied_embeddings:
            continue
        size = entry.size(lambda outputs, inputs: 2 * outputs * inputs)
        if not isinstance(entry, Matrices):
            step_bytes += size
            continue
        used = spec.experts.chosen if ".experts." in name else 1
        step_bytes += size * used // len(entry.stack)
        # Once the last layer has written its KV, it goes on with the last row alone.
        takes_all_rows = name[0].isdigit() and (not name.startswith(last) or name.endswith("qkv"))
        operations += 2 * used * math.prod(entry.shape) * (PROMPT_TOKENS if takes_all_rows else 1)
    attention = 2 * spec.query_heads * spec.head_dim * PROMPT_TOKENS**2
    return step_bytes, operations + (spec.layers - 1) * attention


def one_stream(server):
    stream = server.complete(fresh_prompt(32), 128)
    return 127 / (stream.arrivals[-1] - stream.arrivals[0])


def prompts(server):
    """Prompts a second, with four open at a time."""
    began, each = time.perf_counter(), [fresh_prompt(PROMPT_TOKENS) for _ in range(12)]
    with ThreadPoolExecutor(4) as clients:
        list(clients.map(lambda prompt: server.complete(prompt, 1), each))
    return len(each) / (time.perf_counter() - began)


def batch(server):
    began, each = time.perf_counter(), [fresh_prompt(128) for _ in range(32)]
    with ThreadPoolExecutor(len(each)) as clients:
        list(clients.map(lambda prompt: server.complete(prompt, 128), each))
    return 128 * len(each) / (time.perf_counter() - began)


def pause_after_a_kill(server):
    server.settle()
    stream, pid = Stream(), server.status()["workers"][0]["pid"]
    with ThreadPoolExecutor(1) as client:
        answer = client.submit(server.complete, fresh_prompt(1000), 200, stream)
        wait_until(lambda: len(stream.arrivals) >= 5 or answer.done())
        os.kill(pid, signal.SIGKILL)
        answer.result()
    return max(stream.gaps_s)


def report(name, values, unit, digits=0):
    low, middle, high = (f"{each(values):,.{digits}f}" for each in (min, statistics.median, max))
    print(f"{name}: {middle} {unit} ({low} to {high})", flush=True)
    return statistics.median(values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu", help="cpu serves for a rehearsal")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--quantization", choices=["wint8", "wint4"])
    parser.add_argument("--flags", default="", help="more flags for `paddock serve`")
    args = parser.parse_args()
    print_machine()
    # In a process of its own, so that this one holds nothing on the card.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        place = ("cpu", 256) if args.device == "cpu" else (f"{args.device}:0", 8192)
        bandwidth, matmul_rate = process.submit(measure_ceilings, *place).result()
    print(f"ceilings: {bandwidth / 1e9:,.0f} GB/s, {matmul_rate / 1e12:,.1f} TFLOP/s", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        config = write_random_model(Path(folder), args.shape, args.layers)
        step_bytes, prompt_operations = count_work(describe(with_quantization(Path(folder), config, args.quantization)))
        print(f"one stream reads {step_bytes / 1e6:,.1f} MB of weights a step", flush=True)
        flags = f"--quantization {args.quantization} {args.flags}" if args.quantization else args.flags
        with Paddock(f"--device {args.device} --max-model-len 8192 {flags}", folder) as server:
            print(f"ready after {time.perf_counter() - server.started:.1f} s")
            server.settle()
            rate = report("one stream", [one_stream(server) for _ in range(ROUNDS)], "tokens/s", 1)
            print(f"  {rate * step_bytes / bandwidth:.1%} of the bandwidth's ceiling")
            rate = report("prompts", [PROMPT_TOKENS * prompts(server) for _ in range(ROUNDS)], "tokens/s")
            print(f"  {rate / PROMPT_TOKENS * prompt_operations / matmul_rate:.1%} of the matmul rate")
            report("32 streams", [batch(server) for _ in range(ROUNDS)], "tokens/s")
            report("pause after a kill", [pause_after_a_kill(server) for _ in range(KILLS)], "s", 2)


if __name__ == "__main__":
    main()
