"""What this machine could do at best with a model, as JSON. The probes are a small C program, so this needs `cc`.

python benchmarks/ceilings.py FOLDER
"""

import ctypes
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launcher.bench.workloads import WORKLOADS, Workload
from worker.models.spec import DecoderSpec, describe
from worker.runner import Batch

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


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_ceilings(threads: int, folder: Path) -> tuple[float, float]:
    """Bytes a second over as much memory as the weights take, and floating-point operations a second."""
    with tempfile.TemporaryDirectory() as scratch:
        command = ["cc", "-O2", "-march=native", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{scratch}/probes.so"]
        subprocess.run(command, input=PROBES, text=True, check=True)
        probes = ctypes.CDLL(f"{scratch}/probes.so")
    probes.multiply.restype = probes.stream.restype = ctypes.c_double
    probes.stream.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    weight_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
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


def fewest_steps(workload: Workload) -> list[Step]:
    """The shared prefix once; then, for each wave of requests, one step for all prompts and one for each token."""
    clients, shared, own = workload.concurrency, workload.shared_tokens, workload.prompt_tokens
    wave = [Step("prefill", clients, own, shared, shared)]
    wave += [Step("decode", clients, 1, shared + own + done, shared) for done in range(workload.output_tokens - 1)]
    return [Step("prefix", 1, shared, 0)] * bool(shared) + wave * (workload.requests // clients)


def main() -> None:
    folder = Path(sys.argv[1])
    spec = describe(json.loads((folder / "config.json").read_text()))
    bandwidth, flops = measure_ceilings(len(os.sched_getaffinity(0)), folder)
    figures = {"bytes_per_s": bandwidth, "flops": flops, "kv_bytes_per_token": spec.kv_shape(0, 1).block_bytes(1)}
    for name, workload in WORKLOADS.items():
        tokens = workload.requests * (workload.prompt_tokens if name == "prefill" else workload.output_tokens)
        figures[name] = tokens / sum(step.least_seconds(spec, bandwidth, flops) for step in fewest_steps(workload))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
