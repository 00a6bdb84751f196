"""The loads and the latency bound by which a split of the devices is judged. All follow from the model's costs."""

import math

from tests.simulation.timed import SMOLLM2, Phase, TimedCluster

LONG_PROMPTS, LONG_ANSWERS, STEADY = (2000, 100), (100, 600), (2000, 400)  # mean tokens in and out
_FULL_BATCH = 64


def prefill_s(prompt, costs=SMOLLM2):
    return costs.step_s * math.ceil(prompt / 512) + prompt * (
        costs.prompt_token_s + costs.prompt_context_s * prompt / 2
    )


def decode_s(prompt, answer, costs=SMOLLM2):
    return answer * (costs.step_s / _FULL_BATCH + costs.row_s + costs.context_s * (prompt + answer / 2))


FIRST_TOKEN_S = 3 * prefill_s(LONG_PROMPTS[0])
BETWEEN_TOKENS_S = 5 * (SMOLLM2.step_s + SMOLLM2.row_s)


def phase(lengths, seconds, load, devices=16, costs=SMOLLM2):
    """Requests at this share of the rate that the devices could bear, if the roles could divide them at will."""
    return Phase(seconds, load * devices / (prefill_s(lengths[0], costs) + decode_s(*lengths, costs)), *lengths)


def serve(phases, seed, **settings):
    """Returns the cluster, and how many requests kept within the bound."""
    cluster = TimedCluster(**settings)
    cluster.offer(phases, seed)
    cluster.finish()
    return cluster, sum(each.is_within(FIRST_TOKEN_S, BETWEEN_TOKENS_S) for each in cluster.requests)
