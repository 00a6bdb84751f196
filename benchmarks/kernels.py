"""Rates of the model runner alone, with no server around it, beside this machine's ceilings.

    python benchmarks/kernels.py [MODEL] [--threads N]

PADDOCK_KERNELS picks the kernel version. The ceilings come from a small C program, so this needs `cc`.
"""

import argparse
import ctypes
import json
import mmap
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

from worker.models.spec import DecoderSpec, describe
from worker.paddle_runner import PaddleRunner
from worker.runner import Batch, RunnerContext

BLOCK_SIZE = 64
PROBES = """
#include <stdint.h>
#ifdef __AVX512F__
#define BYTES 64
#elif defined __AVX__
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float floats __attribute__((vector_size(BYTES)));
#ifdef __AVX512BF16__
#include <immintrin.h>
#define MULTIPLY_ADD(sum, x) _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x)
#define FLOPS BYTES
#else
#define MULTIPLY_ADD(sum, x) (sum * x + x)
#define FLOPS (BYTES / 2)
#endif
volatile floats sink;

double multiply(void) {
    floats sums[12], x = sink;
    for (int i = 0; i < 12; i++) sums[i] = sink;
    for (int round = 0; round < 10000000; round++)
        _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sums[i] = MULTIPLY_ADD(sums[i], x);
    for (int i = 0; i < 12; i++) sink = sums[i];
    return 10000000.0 * 12 * FLOPS;
}

double stream(const floats *from, int64_t bytes) {
    floats sums[4] = {0};
    int64_t length = bytes / BYTES / 4;
    for (int64_t at = 0; at < length; at++)
        for (int i = 0; i < 4; i++) {
            __builtin_prefetch(from + i * length + at + 2048 / BYTES, 0, 2);
            sums[i] += from[i * length + at];
        }
    sink = sums[0] + sums[1] + sums[2] + sums[3];
    return bytes;
}
"""


@dataclass(frozen=True)
class Step:
    name: str
    sequences: int
    rows: int  # of each sequence
    context: int  # tokens before them
    shared: int = 0  # how many of those are in blocks that all the sequences share

    def batch(self, vocab_size: int) -> Batch:
        width = -(-(self.context + self.rows) // BLOCK_SIZE)
        tables = 1 + np.arange(self.sequences * width, dtype=np.int32).reshape(self.sequences, width)
        tables[:, : self.shared // BLOCK_SIZE] = tables[0, : self.shared // BLOCK_SIZE]
        starts = self.rows * np.arange(self.sequences + 1, dtype=np.int32)
        tokens = np.random.default_rng(0).integers(vocab_size, size=starts[-1], dtype=np.int32)
        positions = np.tile(self.context + np.arange(self.rows, dtype=np.int32), self.sequences)
        return Batch(tokens, positions, starts, tables, starts[1:] - 1)

    def least_seconds(self, spec: DecoderSpec, bytes_per_second: float, flops: float) -> float:
        """The time to read the weights and the KV once, or to do the multiplications, whichever is longer."""
        query_width, kv_width = spec.query_heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = spec.hidden_size * (query_width + 2 * kv_width)
        rest, head = spec.hidden_size * (query_width + 3 * spec.intermediate_size), spec.hidden_size * spec.vocab_size
        kv_tokens = self.shared + self.sequences * (self.context - self.shared + self.rows)
        read = 2 * (spec.layers * (qkv + rest + 2 * kv_width * kv_tokens) + head)
        attention = 2 * query_width * (self.context + (self.rows + 1) / 2)
        # Past its KV, the last layer is needed for one row of each sequence.
        per_sequence = self.rows * spec.layers * qkv + (self.rows * (spec.layers - 1) + 1) * (rest + attention) + head
        return max(read / bytes_per_second, 2 * self.sequences * per_sequence / flops)


STEPS = [
    Step("decode 1, context 100", 1, 1, 100),
    Step("decode 1, context 4000", 1, 1, 4000),
    Step("decode 8, shared context 1600", 8, 1, 1600, shared=1536),
    Step("decode 32, context 192", 32, 1, 192),
    Step("decode 256, context 60", 256, 1, 60),
    Step("prefill 4 x 128", 4, 128, 0),
    Step("prefill 512, context 1536", 1, 512, 1536),
]


class Alone:
    rank, size = 0, 1

    def all_reduce(self, values: NDArray[np.float32]) -> None:
        pass

    def gather(self, values: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        return [values]


class SharedWeights:
    """Filled once, and mapped afresh for each runner, as a host does for its workers."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("weights")

    def __call__(self, size: int, fill: Callable[[NDArray[np.uint8]], None]) -> NDArray[np.uint8]:
        if not os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, size)
            fill(np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8))
        return np.frombuffer(mmap.mmap(self._descriptor, size, prot=mmap.PROT_READ), np.uint8)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_ceilings(threads: int, weight_bytes: int) -> tuple[float, float]:
    """Bytes a second over as much memory as the weights take, and floating-point operations a second."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-march=native", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/probes.so"]
        subprocess.run(command, input=PROBES, text=True, check=True)
        probes = ctypes.CDLL(f"{folder}/probes.so")
    probes.multiply.restype = probes.stream.restype = ctypes.c_double
    probes.stream.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    share = weight_bytes // threads // mmap.PAGESIZE * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, share * threads), np.float32)
    memory[:] = 1
    cores = sorted(os.sched_getaffinity(0))

    def best_rate(probe: Callable[[int], float]) -> float:
        def pinned(thread: int) -> float:
            os.sched_setaffinity(0, [cores[thread % len(cores)]])
            return probe(thread)

        with ThreadPoolExecutor(threads) as pool:
            amount = sum(pool.map(pinned, range(threads)))
            return amount / min(seconds(lambda: list(pool.map(pinned, range(threads)))) for _ in range(10))

    bandwidth = best_rate(lambda thread: probes.stream(memory.ctypes.data + thread * share, share))
    return bandwidth, best_rate(lambda _: probes.multiply())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=2, help="to spend on each kind of step")
    args = parser.parse_args()

    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    spec = describe(config)
    context = RunnerContext(
        folder, config, "cpu:0", args.threads, Alone(), BLOCK_SIZE, 4096, 512, 512, lambda: None, SharedWeights()
    )
    batches = [step.batch(spec.vocab_size) for step in STEPS]
    kv_shape, blocks = spec.kv_shape(0, 1), 1 + max(int(batch.block_tables.max()) for batch in batches)
    pool = np.frombuffer(mmap.mmap(-1, blocks * kv_shape.block_bytes(BLOCK_SIZE)), np.uint8)
    pool[:] = 0x3C  # a small, finite bfloat16

    def start() -> PaddleRunner:
        runner = PaddleRunner(context)
        runner.attach(pool.reshape(kv_shape.pool_shape(blocks, BLOCK_SIZE)))
        runner.forward(batches[0])
        return runner

    print(f"to the first token: {seconds(start):.2f} s from the checkpoint, {1e3 * seconds(start):.0f} ms on a restart")
    runner = start()
    bandwidth, flops = measure_ceilings(args.threads, sum(file.stat().st_size for file in folder.glob("*.safetensors")))
    print(
        f"{runner.description}, {args.threads} threads; ceilings {bandwidth / 1e9:.1f} GB/s, {flops / 1e9:.0f} GFLOP/s"
    )
    print(f"{'step':<32}{'ms':>9}{'tokens/s':>10}{'of ceiling':>12}")
    for step, batch in zip(STEPS, batches, strict=True):
        times: list[float] = []
        while len(times) < 3 or sum(times) < args.seconds:
            times.append(seconds(partial(runner.forward, batch)))
        median = statistics.median(times)
        share = step.least_seconds(spec, bandwidth, flops) / median
        print(f"{step.name:<32}{1e3 * median:>9.1f}{len(batch.tokens) / median:>10.0f}{share:>12.0%}")


if __name__ == "__main__":
    main()
