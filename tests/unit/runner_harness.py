"""Runs PaddleRunner without a cluster: a replica whose ranks are threads, and a judge of reference answers."""

import json
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from worker.models.findings import with_findings
from worker.models.schemes import with_quantization
from worker.paddle_runner import PaddleRunner
from worker.runner import Batch, RunnerContext

DATA = Path(__file__).parents[1] / "data"
TINY_MODELS = ["tiny-llama", "tiny-qwen2", "tiny-qwen3", "tiny-ernie4_5"]
EXPERT_MODELS = ["tiny-ernie4_5_moe", "tiny-qwen3_moe", "tiny-mixtral", "tiny-granitemoe"]
LONG_CONTEXT_MODELS = ["tiny-mistral", "tiny-gemma3", "tiny-qwen3-yarn"]
PUBLISHED_MODELS = ["tiny-gptq", "tiny-awq", "tiny-w4a16", "tiny-w8a8", "tiny-fp8"]
TOLERANCE = 0.25  # nats, for one token and for a near tie
MEAN_TOLERANCE = 0.06  # nats, over all the tokens of a file


class ThreadGroup:
    def __init__(self, rank, slots, barrier):
        self.rank, self.size = rank, len(slots)
        self._slots, self._barrier = slots, barrier

    def _exchange(self, values):
        assert values.flags.c_contiguous
        self._slots[self.rank] = values.copy()
        self._barrier.wait()
        everyone = list(self._slots)
        self._barrier.wait()
        assert {other.shape for other in everyone} == {values.shape}
        return everyone

    def all_reduce(self, values):
        values[:] = sum(self._exchange(values))

    def gather(self, values):
        everyone = self._exchange(values)
        return everyone if self.rank == 0 else []


def page_aligned(size):
    # Not an mmap: closing one drops the GIL inside a lock of Paddle's, which deadlocks ranks that are threads.
    memory = np.empty(size + mmap.PAGESIZE, np.uint8)
    return memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]


def config_as_launched(folder, quantization=None, config=None):
    config = config or json.loads((folder / "config.json").read_text())
    return with_findings(folder, with_quantization(folder, config, quantization))


class Replica:
    """Pass another replica's `weights` and `pools` to restart it."""

    def __init__(
        self,
        folder,
        size=1,
        threads=1,
        block_size=16,
        blocks=256,
        config=None,
        weights=None,
        pools=None,
        runner=PaddleRunner,
        max_num_seqs=512,
        quantization=None,
    ):
        self.block_size = block_size
        self.weights = weights or {}
        self.progress_calls = 0
        config = config or config_as_launched(folder, quantization)
        slots, barrier = [None] * size, threading.Barrier(size, timeout=10)
        self.config = config
        self.runners = [
            runner(
                RunnerContext(
                    model_path=folder,
                    config=config,
                    device=f"cpu:{rank}",
                    threads=threads,
                    group=ThreadGroup(rank, slots, barrier),
                    block_size=block_size,
                    max_model_len=4096,
                    max_num_seqs=max_num_seqs,
                    max_num_batched_tokens=512,
                    progress=self._progress,
                    shared_weights=lambda size, fill, rank=rank: self._shared_weights(rank, size, fill),
                )
            )
            for rank in range(size)
        ]
        self.pools = pools or [self._pool_of_nans(runner.kv_shape, blocks) for runner in self.runners]
        with ThreadPoolExecutor(size) as threads:  # Capturing a graph takes all the ranks.
            list(threads.map(lambda runner, pool: runner.attach(pool), self.runners, self.pools))
        self._free_blocks = np.random.default_rng(0).permutation(np.arange(1, blocks)).tolist()

    def _progress(self):
        self.progress_calls += 1

    def _shared_weights(self, rank, size, fill):
        if rank not in self.weights:
            self.weights[rank] = page_aligned(size)
            fill(self.weights[rank])
            self.weights[rank].flags.writeable = False
        return self.weights[rank]

    def _pool_of_nans(self, kv_shape, blocks):
        pool = page_aligned(blocks * kv_shape.block_bytes(self.block_size))
        pool[:] = 0xFF
        return pool.reshape(kv_shape.pool_shape(blocks, self.block_size))

    def batch(self, work, logits="last"):
        """`work` is pairs of a Sequence and its next tokens. `logits` is "last", "all" or "none"."""
        positions = []
        for sequence, tokens in work:
            positions += range(sequence.length, sequence.length + len(tokens))
            sequence.length += len(tokens)
            while len(sequence.table) * self.block_size < sequence.length:
                sequence.table.append(self._free_blocks.pop())
        starts = np.cumsum([0] + [len(tokens) for _, tokens in work], dtype=np.int32)
        width = max(len(sequence.table) for sequence, _ in work)
        return Batch(
            tokens=np.concatenate([tokens for _, tokens in work]).astype(np.int32),
            positions=np.array(positions, np.int32),
            starts=starts,
            block_tables=np.array([s.table + [0] * (width - len(s.table)) for s, _ in work], np.int32),
            logit_rows={"last": starts[1:] - 1, "all": np.arange(starts[-1], dtype=np.int32), "none": starts[:0]}[
                logits
            ],
        )

    def step(self, work, logits="last"):
        batch = self.batch(work, logits)
        with ThreadPoolExecutor(len(self.runners)) as threads:
            results = list(threads.map(lambda runner: runner.forward(batch), self.runners))
        return results[0].copy()


class Sequence:
    def __init__(self):
        self.length = 0
        self.table = []


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def reference_errors(replica, reference):
    """Feed each case its reference answer, all in one batch. Return the errors of every step's top five, in nats."""
    cases = json.loads(reference.read_text(encoding="utf-8"))["cases"]
    sequences = [Sequence() for _ in cases]
    errors = []
    for step in range(max(len(case["token_ids"]) for case in cases)):
        live = [(s, case) for s, case in zip(sequences, cases, strict=True) if step < len(case["token_ids"])]
        work = [(s, case["token_ids"][step - 1 : step] if step else case["prompt_token_ids"]) for s, case in live]
        for (_, case), logprobs in zip(live, log_softmax(replica.step(work)), strict=True):
            top5 = dict(case["top5"][step])
            assert max(top5.values()) - top5.get(logprobs.argmax(), -np.inf) <= TOLERANCE, (case["name"], step)
            errors += [abs(logprobs[token] - logprob) for token, logprob in top5.items()]
    return np.array(errors)
