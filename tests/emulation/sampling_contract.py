"""What the CUDA sampler must do, on a real card and on the emulated one. kernel_contract.py includes it."""

import numpy as np
import pytest

from ipc.sampling import Sampling
from tests.emulation.grouped_contract import SILU
from tests.unit.sampling import assert_same_tokens, plan_draws, random_requests
from worker import sampler
from worker.draws import FAILED, NONE
from worker.ops.bfloat16 import narrow, widen
from worker.ops.cuda import sampling
from worker.ops.cuda.sampling import Buffers
from worker.ops.reference_draws import SamplingCase


class LoadedSampler:
    """Logits on a card, with buffers that start as rubbish."""

    def __init__(self, card, logits, most_rows=None):
        self.card, self.kernels, self.shape = card, card.kernels(SILU).sampling, logits.shape
        self.most_rows, self.logits = most_rows or len(logits), card.put(narrow(logits))
        sizes = sampling.buffer_sizes(self.most_rows, logits.shape[1])
        self.at = Buffers(*(card.put(np.full(size, 0xFF, np.uint8)) for size in sizes))

    def request(self, draws):
        joined = sampling.join_draws(draws)
        return sampling.describe(draws, self.card.put(np.pad(joined, (0, -len(joined) % 8))))

    def launch(self):
        self.kernels.sample(self.at, self.most_rows, self.logits, *self.shape)

    def read(self, draws):
        report = self.card.get(self.at.report)[: sampling.report_bytes(draws)]
        return sampling.read_drawn(draws, self.card.get(self.at.ids), report)

    def sample(self, draws):
        self.at = self.at._replace(request=self.card.put(self.request(draws)))
        self.launch()
        return self.read(draws)


def random_step(vocab_size, rows):
    """Draws of every kind, and logits that are exact in bfloat16."""
    requests, logits = random_requests(vocab_size, vocab_size, rows)
    draws = plan_draws(requests)
    draws.rows["given"][::9] = 1
    return draws, widen(narrow(logits))


def plain_draws(rows, **settings):
    return plan_draws([(Sampling(seed=seed, **settings), [1], 1, None) for seed in range(rows)])


def hard_steps(width):
    """By name, draws and logits at the edges of what a sampler takes."""
    random = np.random.default_rng(0)
    flat, few = np.zeros((4, width), np.float32), np.full((4, width), -np.inf, np.float32)
    flat[:, ::2], few[:, [5, width - 1]] = -0.0, [-3, -2.5]
    spread = widen(narrow(random.standard_normal((4, width), np.float32)))
    crowded = spread + 8 * (np.arange(width) % 1024 == 3)  # One thread has all the best.
    bans = {"min_tokens": 1, "bad_words": [[token] for token in range(width) if token % 400 != 2]}
    return {
        "banned": (plain_draws(4, temperature=1, repetition_penalty=1.5, logprobs=2, **bans), spread),
        "banned, and greedy": (plain_draws(4, **bans), spread),
        "banned within top_k": (plain_draws(4, temperature=50, top_k=40, top_p=0.99, **bans), spread),
        "all equal": (plain_draws(4, temperature=1, top_k=700, top_p=0.1, logprobs=20), flat),
        "fewer than top_k": (plain_draws(4, temperature=1, top_k=40, logprobs=5), few),
        "one thread's": (plain_draws(4, temperature=3, top_k=3, logprobs=2), widen(narrow(np.float32(crowded)))),
        "many attempts": (plain_draws(4, temperature=5, top_p=0.01), spread),
        "a large top_k": (plain_draws(4, temperature=2, top_k=width - 100, top_p=0.3), spread),
        "no top_p": (plain_draws(4, temperature=1, top_p=0), spread),
        "only the best": (plain_draws(4, temperature=1, min_p=1), spread),
        "nearly cold": (plain_draws(4, temperature=1e-300), spread),
        "huge": (plain_draws(4, temperature=1, repetition_penalty=1e-200, logprobs=1), np.abs(spread) * 2.0**120),
    }


HARD_STEPS = hard_steps(2500)


def failing_step():
    """Only the last row has a token."""
    draws, logits = plain_draws(7, temperature=1, logprobs=1), np.zeros((7, 1100), np.float32)
    logits[0, 1099], logits[1, 0], logits[2, 70], logits[3], logits[4, 9] = np.nan, -np.nan, np.inf, -np.inf, np.nan
    draws.rows["given"][4], draws.rows["mask"][5] = 1, 0
    return type(draws)(draws.rows, draws.edits, np.zeros((1, 138), np.uint8)), logits


class SamplingContract:
    @pytest.mark.parametrize(("vocab_size", "rows"), [(3, 40), (1021, 140), (5000, 40)])
    def test_the_sampler_draws_what_numpy_does(self, card, vocab_size, rows):
        draws, logits = random_step(vocab_size, rows)
        assert_same_tokens(draws, LoadedSampler(card, logits).sample(draws), sampler.sample(logits, draws), vocab_size)

    @pytest.mark.parametrize("name", HARD_STEPS)
    def test_the_sampler_draws_what_numpy_does_at_the_edges(self, card, name):
        draws, logits = HARD_STEPS[name]
        drawn = LoadedSampler(card, logits).sample(draws)
        assert_same_tokens(draws, drawn, sampler.sample(logits, draws), logits.shape[1])

    def test_the_sampler_passes_the_trial_of_paddock_check(self, card):
        case = SamplingCase()
        case.check(LoadedSampler(card, case.logits).sample(case.draws))

    def test_a_row_fails_alone_if_its_logits_are_not_finite_or_its_mask_allows_nothing(self, card):
        draws, logits = failing_step()
        ids = LoadedSampler(card, logits).sample(draws).ids.tolist()
        assert ids == sampler.sample(logits, draws).ids.tolist() and ids.count(FAILED) == 6

    def test_rows_of_padding_are_not_sampled_and_their_ids_are_zero(self, card):
        logits = np.full((4, 50), np.nan, np.float32)
        logits[:2] = np.eye(50)[[7, 9]]
        loaded, draws = LoadedSampler(card, logits, most_rows=6), plain_draws(2)
        loaded.sample(draws)
        assert card.get(loaded.at.ids).view(np.int32).tolist() == [7, 9, 0, 0, 0, 0]
        assert (draws.rows["alternatives"] == NONE).all() and (card.get(loaded.at.report) == 0xFF).all()

    @pytest.mark.parametrize("first_token", [0, 100])
    def test_awaited_tokens_are_filled_in_and_a_failed_one_is_in_the_vocabulary(self, card, first_token):
        at = Buffers(0, 0, card.put(np.int32([150, FAILED, 3])), 0)
        tokens = card.put(np.int32([5, -3, 0, -1, 170, -2] * 200) - np.int32(first_token))
        card.kernels(SILU).sampling.fill_in(at, tokens, 1200, first_token)
        assert (card.get(tokens) + first_token).tolist() == [5, 3, 0, 150, 170, 0] * 200
