"""Rates of the model runner alone, with no server around it, beside this machine's ceilings.

    python benchmarks/kernels.py [MODEL] [--threads N] [--quantization wint4]
    python benchmarks/kernels.py llama-3.2-1b [--layers N]    # its dimensions, with random weights

PADDOCK_KERNELS picks the kernel version. The ceilings come from a small C program, so this needs `cc`.
"""

import argparse
import mmap
import os
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from ceilings import BLOCK_SIZE, Model, Step, measure_ceilings, seconds
from common import MODEL, TOY, make_parser, model_folder, spread, start
from numpy.typing import NDArray
from shapes import SHAPES, write_random_model

from ipc.group import Alone
from worker.paddle_runner import PaddleRunner
from worker.runner import RunnerContext

STEPS = [
    Step("decode 1, context 100", 1, 1, 100),
    Step("decode 1, context 4000", 1, 1, 4000),
    *(Step(f"verify {rows} rows, context 500", 1, rows, 500, drafts=True) for rows in (1, 2, 3, 4, 6, 8)),
    Step("decode 8, shared context 1600", 8, 1, 1600, shared=1536),
    Step("decode 32, context 192", 32, 1, 192),
    Step("decode 256, context 60", 256, 1, 60),
    Step("prefill 4 x 128", 4, 128, 0),
    Step("prefill 512, context 1536", 1, 512, 1536),
]


class SharedWeights:
    """Filled once, and mapped afresh for each runner, as a host does for its workers."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("weights")

    def __call__(self, size: int, fill: Callable[[NDArray[np.uint8]], None]) -> NDArray[np.uint8]:
        if not os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, size)
            fill(np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8))
        return np.frombuffer(mmap.mmap(self._descriptor, size, prot=mmap.PROT_READ), np.uint8)


def main() -> None:
    parser = make_parser(__doc__, model=None)
    models = f"a hub name, a folder, or one of {', '.join(SHAPES)}"
    parser.add_argument("name", nargs="?", default=MODEL, metavar="MODEL", help=models)
    parser.add_argument("--layers", type=int, default=4, help="of a model with random weights")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--quantization", choices=["wint8", "wint4"])
    parser.add_argument("--steps", default="", help="only the steps whose names match this regular expression")
    parser.add_argument("--seconds", type=float, default=2, help="to spend on each kind of step")
    parser.add_argument(
        "--busy", action="store_true", help="also give the share of each rate kept beside a busy process"
    )
    args = start(parser, name=TOY, layers=1, seconds=0, steps="context 100$|4 x 128")

    if args.name in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            write_random_model(Path(folder), args.name, args.layers)
            measure(Path(folder), args)
    else:
        measure(model_folder(args.name), args)


def measure(folder: Path, args: argparse.Namespace) -> None:
    model, steps = Model(folder, args.quantization), [step for step in STEPS if re.search(args.steps, step.name)]
    config, spec = model.config, model.spec
    context = RunnerContext(
        folder, config, "cpu:0", args.threads, Alone(), BLOCK_SIZE, 4096, 512, 512, lambda: None, SharedWeights()
    )
    batches = [step.batch(spec.vocab_size) for step in steps]
    kv_shape, blocks = spec.kv_shape(0, 1), 3 + max(int(batch.block_tables.max()) for batch in batches)
    pool = np.frombuffer(mmap.mmap(-1, blocks * kv_shape.block_bytes(BLOCK_SIZE)), np.uint8)
    pool[:] = 0x3C  # a small, finite bfloat16

    def load() -> PaddleRunner:
        runner = PaddleRunner(context)
        runner.attach(pool.reshape(kv_shape.pool_shape(blocks, BLOCK_SIZE)))
        runner.forward(STEPS[0].batch(spec.vocab_size))
        return runner

    print(f"to the first token: {seconds(load):.2f} s from the checkpoint, {1e3 * seconds(load):.0f} ms on a restart")
    runner = load()
    ceilings = measure_ceilings(args.threads, model)
    print(f"{runner.description}, {args.threads} threads; ceilings: {ceilings}")
    print(f"{'step':<32}{'ms':>26}{'tokens/s':>10}{'of ceiling':>12}" + f"{'kept':>8}" * args.busy)
    for step, batch in zip(steps, batches, strict=True):
        forward = partial(runner.forward, batch)
        times = repeat(forward, args.seconds)
        median = statistics.median(times)
        share = step.least_seconds(model, ceilings) / median
        milliseconds = spread([1e3 * each for each in times], ".1f")
        line = f"{step.name:<32}{milliseconds:>26}{len(batch.tokens) / median:>10.0f}{share:>12.0%}"
        if args.busy:
            with busy_process():  # Means, since a median would hide the steps that wait out another's time slice.
                line += f"{statistics.mean(times) / statistics.mean(repeat(forward, args.seconds)):>8.0%}"
        print(line)


def repeat(work: Callable[[], object], least_seconds: float) -> list[float]:
    times: list[float] = []
    while len(times) < 3 or sum(times) < least_seconds:
        times.append(seconds(work))
    return times


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as process:
        try:
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    main()
