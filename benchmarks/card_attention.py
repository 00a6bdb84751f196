"""Attention over a pool that another process owns, as a worker's is, against a private one. It needs no Paddle.

python -m benchmarks.card_attention
"""

import argparse
import multiprocessing
import statistics
import time

from cache_manager.pools import create_pool, open_pool
from ipc.codec import decode, encode
from ipc.kv import KVShape
from tests.emulation.kernel_contract import LoadedCase
from tests.gpu.card import RealCard
from worker.ops.interface import Geometry
from worker.ops.reference import AttentionCase

GEOMETRY = Geometry(query_heads=32, kv_heads=8, head_dim=128, block_size=64, norm_epsilon=1e-6)  # an 8B model's
SHAPE = KVShape(1, GEOMETRY.kv_heads, 0, GEOMETRY.kv_heads, 2 * GEOMETRY.head_dim, "benchmark")
DEADLINE_S = 600


def own_pool(device, blocks, line):
    pool = create_pool(device, "benchmark", SHAPE, blocks, GEOMETRY.block_size)
    line.send_bytes(encode(pool.handle))
    line.poll(DEADLINE_S)


def compare(card, device, chunks, launches, rounds):
    """Median seconds for one layer's attention over each pool. Their rounds alternate."""
    case, spawn = AttentionCase(GEOMETRY, chunks), multiprocessing.get_context("spawn")
    line, owners_end = spawn.Pipe()
    owner = spawn.Process(target=own_pool, args=(device, case.pool.shape[1] - 1, owners_end), daemon=True)
    owner.start()
    owners_end.close()
    if not line.poll(DEADLINE_S):
        raise TimeoutError("the pool's owner did not start")
    shared = open_pool(decode(line.recv_bytes()), SHAPE, GEOMETRY.block_size)

    replays = []
    for address in (shared.array.data_ptr(), None):
        loaded = LoadedCase(card, GEOMETRY, case, card.put(case.pool, address))
        loaded.store_kv()
        loaded.attend()
        loaded.check()
        replays.append(card.capture(lambda loaded=loaded: [loaded.attend() for _ in range(launches)]))
    times = [[], []]
    for _ in range(rounds):
        for replay, own in zip(replays, times, strict=True):
            start = time.perf_counter()
            replay()
            card.wait()
            own.append((time.perf_counter() - start) / launches)
    del shared  # It must be closed before its owner frees it.
    line.close()
    owner.join(DEADLINE_S)
    card.free()
    return [statistics.median(own) for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", type=int, default=0)
    parser.add_argument("--context", type=int, default=2048, help="tokens of each sequence")
    parser.add_argument("--sequences", type=int, default=32, help="of the batched decode; its KV should outgrow L2")
    parser.add_argument("--launches", type=int, default=50, help="in each round")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    card, last = RealCard(args.card), range(args.context - 1, args.context)
    steps = {
        "decode, 1": [last],
        f"decode, {args.sequences}": [last] * args.sequences,
        "prefill": [range(args.context)],
    }
    print(f"{'step':<12}{'shared µs':>12}{'private µs':>12}{'ratio':>8}{'KV GB/s':>10}{'TFLOP/s':>10}")
    for name, chunks in steps.items():
        shared, private = compare(card, f"gpu:{args.card}", chunks, args.launches, args.rounds)
        kv_bytes = SHAPE.block_bytes(len(chunks) * args.context)
        flops = 4 * GEOMETRY.query_heads * GEOMETRY.head_dim * sum(sum(chunk) + len(chunk) for chunk in chunks)
        print(
            f"{name:<12}{shared * 1e6:>12.1f}{private * 1e6:>12.1f}{shared / private:>8.3f}"
            f"{kv_bytes / shared / 1e9:>10.0f}{flops / shared / 1e12:>10.1f}"
        )


if __name__ == "__main__":
    main()
