"""Draws from the step's own preparation, for any sampler. The tests on a card import this, so it needs no Paddle."""

import numpy as np
import pytest

from ipc.leases import Place
from ipc.sampling import Sampling
from worker import sampler
from worker.choosing import prepare_draws, read_tokens
from worker.scheduler import Scheduler


def plan_draws(requests):
    """`requests` has a Sampling, the tokens, the prompt's length and a matcher or None, for each row."""
    scheduler = Scheduler(1 << 20, len(requests), len(requests))
    for lease, (sampling, tokens, prompt_len, matcher) in enumerate(requests):
        scheduler.handle(Place(lease, tokens, prompt_len, 1 << 20, [2], sampling, [1], len(tokens) - 1, False))
        scheduler.sequences[lease].matcher = matcher
    return prepare_draws(scheduler.plan())


def sample(logits, sampling, tokens, prompt_len, matcher=None, *, using=sampler.sample):
    """None if the row failed."""
    draws = plan_draws([(sampling, tokens, prompt_len, matcher)])
    return next(iter(read_tokens(draws, using(np.array([logits], np.float32), draws), range(1), len(logits))), None)


class RandomMask:
    def __init__(self, random, vocab_size):
        self._bits = np.packbits(random.random(vocab_size + 1) < 0.3, bitorder="little") | np.uint8(1)

    def mask(self, end_tokens):
        return self._bits


def random_requests(seed, vocab_size, count):
    random = np.random.default_rng(seed)

    def one_of(*values):
        return values[random.integers(len(values))]

    def request():
        biased = random.permutation(vocab_size)[: one_of(0, 0, 3)].tolist()
        sampling = Sampling(
            seed=int(random.integers(2**64, dtype=np.uint64)),
            choice=one_of(0, 7),
            temperature=one_of(0, 0.3, 1, 1.7),
            top_p=one_of(1, 1, 0.9, 0.2),
            top_k=one_of(0, 0, 1, 40, vocab_size - 1, 2**40),
            min_p=one_of(0, 0, 0.05),
            presence_penalty=one_of(0, 0.5),
            frequency_penalty=one_of(0, -0.3),
            repetition_penalty=one_of(1, 1.3, 0.7),
            bias_tokens=biased,
            bias_values=random.normal(0, 5, len(biased)).tolist(),
            logprobs=one_of(None, 0, 5, 20),
        )
        return sampling, random.integers(vocab_size, size=60).tolist(), 20, one_of(None, RandomMask(random, vocab_size))

    logits = (3 * random.standard_normal((count, vocab_size))).round(1).astype(np.float32)  # with many ties
    return [request() for _ in range(count)], logits


def assert_same_tokens(draws, actual, expected, vocab_size):
    rows = range(len(draws.rows))
    actual, expected = (read_tokens(draws, drawn, rows, vocab_size) for drawn in (actual, expected))
    assert len(expected) == len(rows)
    assert [(token.id, token.top_ids) for token in actual] == [(token.id, token.top_ids) for token in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert [ours.logprob, *ours.top_logprobs] == pytest.approx([theirs.logprob, *theirs.top_logprobs], abs=1e-5)
