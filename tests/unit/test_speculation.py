"""What is drafted, and how much."""

import math

import numpy as np
import pytest

from ipc.leases import Place
from ipc.sampling import Sampling, Token
from worker.ngram import NgramDrafter
from worker.scheduler import Scheduler
from worker.speculation import Speculation, StepTimes

END = 2


def generate(prompts, answers, step_seconds, blocks=1000, drafter=None):
    """Decode with a model that gives these answers. Returns each step's drafts."""
    scheduler, speculation = Scheduler(16, 64, 4096), Speculation(drafter or NgramDrafter(), 16, 16, 4096)
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    for lease, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
        scheduler.handle(Place(lease, prompt, len(prompt), len(text), [END], Sampling(), [1] * blocks, 0, False))
    steps, sequences = [], list(scheduler.sequences.values())
    while chunks := scheduler.plan():
        speculation.add_drafts(chunks)
        rows = sum(len(chunk.tokens) + len(chunk.drafts) for chunk in chunks)
        speculation.times.learn(rows, step_seconds(rows))
        for chunk in chunks:
            assert chunk.end + len(chunk.drafts) <= min(16 * blocks, chunk.sequence.placed.max_len - 1)
            drawn = texts[chunk.sequence.placed.lease][chunk.end :][: chunk.logit_rows]
            scheduler.complete(chunk, chunk.keep(list(map(Token, drawn))))
        steps.append([chunk.drafts for chunk in chunks])
    assert all(each.tokens == text[: len(each.tokens)] for each, text in zip(sequences, texts, strict=True))
    return steps[1:]


def words(seed, count, vocab_size=30000):
    return np.random.default_rng(seed).integers(3, vocab_size, count).tolist()


def roofline(free_rows):
    return lambda rows: max(1, rows / free_rows)


def drafted(steps):
    return sum(len(draft) for step in steps for draft in step)


def test_a_copy_of_the_prompt_takes_few_steps():
    text = words(0, 400)
    assert len(generate([text], [text], roofline(16))) < 50


def test_a_repetition_is_drafted_past_the_end_of_the_text():
    assert [5, 6, 5, 6, 5, 6] in [step[0][:6] for step in generate([[5, 6] * 20], [[5, 6] * 50], roofline(16))]


def test_drafts_fall_to_nothing_while_they_fail_and_come_back():
    noise, text = words(0, 700, vocab_size=60), words(1, 200)
    steps = generate([text + noise[:300]], [noise[300:] + text], roofline(3))
    assert drafted(steps[100:380]) < 28 and len(steps) < 500


def test_a_machine_with_less_arithmetic_drafts_less():
    text = words(0, 600)
    edited = [token if index % 12 else 3 for index, token in enumerate(text)]
    assert drafted(generate([text], [edited], roofline(2))) < 0.7 * drafted(generate([text], [edited], roofline(24)))


def test_a_full_batch_has_no_drafts():
    texts = [words(seed, 40) for seed in range(17)]
    assert not drafted(generate(texts, texts, roofline(64)))
    assert drafted(generate(texts[:4], texts[:4], roofline(64)))


def test_a_draft_stops_at_an_end_token_and_at_the_last_block():
    text = [*words(0, 60), END, *words(1, 30)]
    assert all(END not in step[0] for step in generate([text], [text], roofline(16)))
    assert drafted(generate([text], [text], roofline(16), blocks=7))


@pytest.mark.parametrize("free_rows", [2, 20])
def test_step_times_are_learnt_and_survive_a_stall(free_rows):
    times, random = StepTimes(), np.random.default_rng(0)
    for step, rows in enumerate(random.choice([1, 1, 3, 9, 200], 300).tolist()):
        times.learn(rows, 100 if step == 250 else math.hypot(1, rows / free_rows))
    assert [times.seconds(rows) for rows in (1, 16)] == pytest.approx(
        np.hypot(1, [1 / free_rows, 16 / free_rows]), 0.05
    )
