"""What this machine could do at best with a model, as JSON. The probes are a small C program, so this needs `cc`.

python benchmarks/ceilings.py FOLDER [wint8|wint4]
"""

import ctypes
import json
import math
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

from launcher.cli.bench.workloads import WORKLOADS, Workload
from worker.models.decoder_plan import decoder_plan
from worker.models.plan import Matrices
from worker.models.schemes import with_quantization
from worker.models.spec import describe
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

double multiply16(void) {
    floats sums[12], x = sink;
    _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sums[i] = sink;
    for (int round = 0; round < 10000000; round++)
        _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sums[i] = MULTIPLY_ADD(sums[i], x);
    _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sink = sums[i];
    return 10000000.0 * 12 * FLOPS;
}

#if defined __AVX512VNNI__
#define ADD_PRODUCTS(bits, sum, x) __asm__("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x))
#define OPERATIONS(bits) (2 * BYTES)
#elif defined __AVX2__ /* Products are summed in 16 bits. Those of 8-bit codes must be widened after every four. */
#define ADD_PRODUCTS(bits, sum, x) \\
    if (bits == 4) __asm__("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(spare[0]) : "v"(x)); \\
    else __asm__("vpmaddubsw %3, %3, %1; vpmaddubsw %3, %3, %2; vpaddw %2, %1, %1; vpmaddwd %3, %1, %1;" \\
                 "vpaddd %1, %0, %0" : "+v"(sum), "=&v"(spare[0]), "=&v"(spare[1]) : "v"(x))
#define OPERATIONS(bits) (bits == 4 ? 2 * BYTES : 4 * BYTES)
#else
#define ADD_PRODUCTS(bits, sum, x) sum = MULTIPLY_ADD(sum, x)
#define OPERATIONS(bits) FLOPS
#endif

static inline __attribute__((always_inline)) double multiply_integers(int bits) {
    floats sums[12], x = sink, spare[2];
    _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sums[i] = sink;
    for (int round = 0; round < 10000000; round++)
        _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) { ADD_PRODUCTS(bits, sums[i], x); }
    _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sink = sums[i];
    return 10000000.0 * 12 * OPERATIONS(bits);
}
double multiply8(void) { return multiply_integers(8); }
double multiply4(void) { return multiply_integers(4); }

double stream(const floats *from, int64_t bytes, int prefetch) { /* It helps some CPUs, and slows others. */
    floats sums[4] = {0};
    int64_t length = bytes / BYTES / 4;
    for (int64_t at = 0; at < length; at++)
        _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) {
            if (prefetch) __builtin_prefetch(from + i * length + at + 2048 / BYTES, 0, 2);
            sums[i] += from[i * length + at];
        }
    sink = sums[0] + sums[1] + sums[2] + sums[3];
    return bytes;
}
"""


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    operations_per_s: dict[int, float]  # by the bits of the weights

    def __str__(self) -> str:
        rates = ", ".join(f"{rate / 1e9:.0f} at {bits} bits" for bits, rate in self.operations_per_s.items())
        return f"{self.bytes_per_s / 1e9:.1f} GB/s; billions of operations a second: {rates}"


class Model:
    def __init__(self, folder: Path, quantization: str | None = None) -> None:
        self.config = with_quantization(folder, json.loads((folder / "config.json").read_text()), quantization)
        self.spec = describe(self.config)
        self.plan = decoder_plan(self.spec, 0, 1)
        self.sizes = {
            name: entry.size(lambda outputs, inputs: 2 * outputs * inputs) for name, entry in self.plan.items()
        }


@dataclass(frozen=True)
class Step:
    name: str
    sequences: int
    rows: int  # of each sequence
    context: int  # tokens before them
    shared: int = 0  # how many of those are in blocks that all the sequences share
    drafts: bool = False  # Then every row needs logits, and not only each sequence's last.

    def batch(self, vocab_size: int) -> Batch:
        width = math.ceil((self.context + self.rows) / BLOCK_SIZE)
        tables = 1 + np.arange(self.sequences * width, dtype=np.int32).reshape(self.sequences, width)
        tables[:, : self.shared // BLOCK_SIZE] = tables[0, : self.shared // BLOCK_SIZE]
        starts = self.rows * np.arange(self.sequences + 1, dtype=np.int32)
        tokens = np.random.default_rng(0).integers(vocab_size, size=starts[-1], dtype=np.int32)
        positions = np.tile(self.context + np.arange(self.rows, dtype=np.int32), self.sequences)
        logit_rows = np.arange(len(tokens), dtype=np.int32) if self.drafts else starts[1:] - 1
        return Batch(tokens, positions, starts, tables, logit_rows)

    def least_seconds(self, model: Model, ceilings: Ceilings) -> float:
        """The time to read the weights and the KV once, or to do the multiplications, whichever is longer."""
        spec, rates = model.spec, ceilings.operations_per_s
        kv_tokens = self.shared + self.sequences * (self.context - self.shared + self.rows)
        read = spec.kv_shape(0, 1).block_bytes(1) * kv_tokens
        # Past its KV, the last layer is needed only for the rows that give logits.
        late_rows = self.rows if self.drafts else 1
        attending = self.sequences * (self.rows * (spec.layers - 1) + late_rows)
        computing = 4 * attending * spec.query_heads * spec.head_dim * (self.context + (self.rows + 1) / 2) / rates[16]
        for name, entry in model.plan.items():
            if not isinstance(entry, Matrices) or (name == "embedding" and not spec.tied_embeddings):
                continue
            layer, _, kind = name.partition(".")
            is_late = not kind or (int(layer) == spec.layers - 1 and kind != "qkv")
            rows = self.sequences * (late_rows if is_late else self.rows)
            share = spec.experts.chosen / spec.experts.count if kind.startswith("experts") else 1
            read += model.sizes[name] * (1 - (1 - share) ** rows)  # as if rows chose their experts at random
            operations = 2 * rows * share * len(entry.stack) * math.prod(entry.shape)
            computing += operations / rates[entry.quantized.bits if entry.quantized else 16]
        return max(read / ceilings.bytes_per_s, computing)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_ceilings(threads: int, model: Model) -> Ceilings:
    """The bandwidth is over as much memory as the weights take."""
    with tempfile.TemporaryDirectory() as scratch:
        command = ["cc", "-O2", "-march=native", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{scratch}/probes.so"]
        subprocess.run(command, input=PROBES, text=True, check=True)
        probes = ctypes.CDLL(f"{scratch}/probes.so")
    multipliers = {bits: getattr(probes, f"multiply{bits}") for bits in (16, 8, 4)}
    for probe in (*multipliers.values(), probes.stream):
        probe.restype = ctypes.c_double
    probes.stream.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
    share = sum(model.sizes.values()) // threads // mmap.PAGESIZE * mmap.PAGESIZE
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

    def reading(prefetch: bool) -> float:
        return best_rate(lambda thread: probes.stream(memory.ctypes.data + thread * share, share, prefetch))

    bandwidth = max(reading(True), reading(False))
    return Ceilings(bandwidth, {bits: best_rate(lambda _, run=run: run()) for bits, run in multipliers.items()})


def fewest_steps(workload: Workload) -> list[Step]:
    """The shared prefix once; then, for each wave of requests, one step for all prompts and one for each token."""
    clients, shared, own = workload.concurrency, workload.shared_tokens, workload.prompt_tokens
    wave = [Step("prefill", clients, own, shared, shared)]
    wave += [Step("decode", clients, 1, shared + own + done, shared) for done in range(workload.output_tokens - 1)]
    return [Step("prefix", 1, shared, 0)] * bool(shared) + wave * (workload.requests // clients)


def main() -> None:
    model = Model(Path(sys.argv[1]), *sys.argv[2:])
    ceilings = measure_ceilings(len(os.sched_getaffinity(0)), model)
    figures = {"bytes_per_s": ceilings.bytes_per_s, "kv_bytes_per_token": model.spec.kv_shape(0, 1).block_bytes(1)}
    figures |= {f"operations_{bits}": rate for bits, rate in ceilings.operations_per_s.items()}
    for name, workload in WORKLOADS.items():
        tokens = workload.requests * (workload.prompt_tokens if name == "prefill" else workload.output_tokens)
        figures[name] = tokens / sum(step.least_seconds(model, ceilings) for step in fewest_steps(workload))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
