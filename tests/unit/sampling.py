"""One token from one row of logits, through the step's own preparation and any sampler."""

import numpy as np

from ipc.leases import Place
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
