from collections import Counter

import numpy as np
import pytest

from ipc.sampling import Sampling
from tests.unit.sampling import assert_same_tokens, plan_draws, random_requests, sample
from tests.unit.test_kernels import SMALL, VERSIONS, every_version
from worker import sampler
from worker.choosing import after_token, edits_of
from worker.ops import choice

# Spread over a large vocabulary, so that a draw crosses segments.
LIKELY = {3: 0.5, 300: 0.3, 700: 0.15, 999: 0.05}


@pytest.fixture(params=["numpy", VERSIONS[0]])
def using(request):
    return sampler.sample if request.param == "numpy" else choice.make_ops(request.param, SMALL, 2).sample


def count_draws(using, logits, settings, count):
    draws = plan_draws([(Sampling(seed=seed, **settings), [1], 1, None) for seed in range(count)])
    return Counter(using(np.tile(logits, (count, 1)), draws).ids.tolist())


def logits_of(probabilities):
    logits = np.full(1000, -np.inf, np.float32)
    logits[list(probabilities)] = np.log(list(probabilities.values())) + 4
    return logits


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1.0}, LIKELY),
        ({"temperature": 0.5}, {token: p * p for token, p in LIKELY.items()}),
        ({"temperature": 1.0, "top_k": 3}, {3: 0.5, 300: 0.3, 700: 0.15}),
        ({"temperature": 1.0, "top_p": 0.7}, {3: 0.5, 300: 0.3}),
        ({"temperature": 1.0, "top_k": 2, "top_p": 0.6}, {3: 1}),
        ({"temperature": 1.0, "top_p": 0.0}, {3: 1}),
        ({"temperature": 1.0, "min_p": 0.25}, {3: 0.5, 300: 0.3, 700: 0.15}),
        ({"temperature": 0.5, "min_p": 0.25}, {3: 0.25, 300: 0.09}),
        ({"temperature": 1.0, "min_p": 0.5, "top_p": 0.6}, {3: 1}),
        ({"temperature": 1.0, "min_p": 1.0}, {3: 1}),
        ({"temperature": 1e-300}, {3: 1}),
    ],
)
def test_draws_follow_the_distribution(using, settings, weights):
    drawn = count_draws(using, logits_of(LIKELY), settings, 2000)
    assert drawn.keys() == weights.keys()
    for token, weight in weights.items():
        assert drawn[token] / 2000 == pytest.approx(weight / sum(weights.values()), abs=0.035)


def test_randomness_is_a_function_of_seed_choice_and_position(using):
    def draw(seed, choice, position):
        return sample(np.zeros(50_000, np.float32), Sampling(seed, choice, 1.0), [0] * position, 1, using=using).id

    assert draw(1, 0, 5) == draw(1, 0, 5)
    assert len({draw(1, 0, 5), draw(2, 0, 5), draw(1, 1, 5), draw(1, 0, 6)}) == 4


@pytest.mark.parametrize(
    ("settings", "tokens", "wanted"),
    [
        ({"presence_penalty": 0.6}, [3, 1], 3),  # The prompt does not count.
        ({"presence_penalty": 0.6}, [1, 3], 300),
        ({"presence_penalty": 0.3}, [1, 3, 3], 3),
        ({"frequency_penalty": 0.3}, [1, 3, 3], 300),
        ({"repetition_penalty": 1.5}, [3], 300),  # Here it does.
        ({"bias_tokens": [999], "bias_values": [3.0]}, [1], 999),
    ],
)
def test_penalties_and_bias_move_the_choice_but_not_the_log_probabilities(using, settings, tokens, wanted):
    token = sample(logits_of(LIKELY), Sampling(logprobs=2, **settings), tokens, 1, using=using)
    assert (token.id, token.top_ids) == (wanted, [3, 300])
    assert np.exp([token.logprob, *token.top_logprobs]) == pytest.approx([LIKELY[wanted], 0.5, 0.3], rel=1e-5)


@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_not_finite_are_an_error(using, logits):
    for padding in (0, 100):
        assert sample([*logits, *[-np.inf] * padding], Sampling(), [1], 1, using=using) is None


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.95])
def test_top_p_over_many_tokens_matches_a_sort(using, top_p):
    logits = np.random.default_rng(0).normal(size=300).astype(np.float32)
    order = np.argsort(-logits)
    shares = np.exp(logits[order].astype(float)) / np.exp(logits.astype(float)).sum()
    nucleus = order[: np.searchsorted(shares.cumsum(), top_p) + 1]
    drawn = count_draws(using, logits, {"temperature": 1.0, "top_p": top_p}, 3000)
    assert drawn.keys() <= set(nucleus)
    wanted = shares[: len(nucleus)].cumsum()
    assert np.cumsum([drawn[token] / 3000 for token in nucleus]) == pytest.approx(wanted / wanted[-1], abs=0.03)


@every_version
@pytest.mark.parametrize("vocab_size", [3, 256, 1021])
def test_the_native_sampler_draws_what_numpy_does(version, vocab_size):
    requests, logits = random_requests(vocab_size, vocab_size, 150)
    draws = plan_draws(requests)
    draws.rows["given"][::9] = 1
    draws.rows["edits"][::9], draws.rows["mask"][::9] = 0, -1
    drawn = choice.make_ops(version, SMALL, 3).sample(logits.copy(), draws)
    assert_same_tokens(draws, drawn, sampler.sample(logits, draws), vocab_size)


def test_edits_that_follow_an_answer_equal_those_rebuilt_from_it():
    sampling = Sampling(presence_penalty=1, bias_tokens=[9, 4], bias_values=[1, 2])
    tokens = np.random.default_rng(0).integers(12, size=30).tolist()
    edits = edits_of(sampling, tokens[:3], 3)
    for length in range(4, 31):
        edits = after_token(edits, tokens[length - 1])
        assert edits.tolist() == edits_of(sampling, tokens[:length], 3).tolist()
