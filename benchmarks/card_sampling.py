"""The time that a GPU's sampler adds to a step, replayed from a graph. It needs no Paddle.

python -m benchmarks.card_sampling
"""

import argparse
from functools import partial

import numpy as np

from cache_manager.pools.trial import least_seconds
from tests.emulation.sampling_contract import LoadedSampler, plain_draws
from tests.gpu.card import RealCard

ROWS = (1, 32, 256)
LAUNCHES = 20  # in a graph
SETTINGS = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top_p": {"temperature": 0.8, "top_p": 0.9},
    "top_k of 40": {"temperature": 0.8, "top_p": 0.9, "top_k": 40},
    "top_k of 50,000": {"temperature": 0.8, "top_k": 50_000},
    "penalties": {"temperature": 0.8, "repetition_penalty": 1.1},
    "20 alternatives": {"logprobs": 20},
}


def seconds(card, logits, settings):
    loaded = LoadedSampler(card, logits)
    loaded.sample(plain_draws(len(logits), **settings))
    replay = card.capture(lambda: [loaded.launch() for _ in range(LAUNCHES)])
    least = least_seconds(lambda: (replay(), card.wait()))
    card.free()
    return least / LAUNCHES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", type=int, default=0)
    parser.add_argument("--vocab-size", type=int, default=151_936)
    args = parser.parse_args()

    logits = 3 * np.random.default_rng(0).standard_normal((max(ROWS), args.vocab_size), np.float32)
    measure = partial(seconds, RealCard(args.card))
    print(f"{'µs for rows':<18}", *(f"{rows:>8}" for rows in ROWS))
    for name, settings in SETTINGS.items():
        print(f"{name:<18}", *(f"{1e6 * measure(logits[:rows], settings):>8.0f}" for rows in ROWS))


if __name__ == "__main__":
    main()
