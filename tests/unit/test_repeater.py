"""A decode step that reruns the last step's queue gives what queueing it anew would."""

import numpy as np
import pytest

from tests.unit.runner_harness import DATA, Replica, Sequence
from worker.models.decoder import Decoder

MODEL = DATA / "models" / "tiny-qwen3"


@pytest.fixture(autouse=True)
def native_kernels(monkeypatch):
    monkeypatch.delenv("PADDOCK_KERNELS", raising=False)


@pytest.mark.parametrize("ranks", [1, 2])
def test_repeated_steps_give_the_logits_of_one_prefill(monkeypatch, ranks):
    tokens = np.random.default_rng(0).integers(100, size=(3, 40))
    replica = Replica(MODEL, ranks, block_size=16)
    expected = [replica.step([(Sequence(), row)], logits="all").copy() for row in tokens]

    queued, run = [], Decoder.run
    monkeypatch.setattr(Decoder, "run", lambda *arguments: queued.append(1) or run(*arguments))
    sequences = [Sequence() for _ in tokens]
    for step in range(40):
        if step == 25:
            replica.step([(Sequence(), np.arange(90))])  # Every op's working memory moves.
        chosen = [step % 3, (step + 1) % 3] if step < 36 else [0]  # One shape holds other sequences each time.
        logits = replica.step([(sequences[i], tokens[i, sequences[i].length :][:1]) for i in chosen])
        for row, i in zip(logits, chosen, strict=True):
            assert (row == expected[i][sequences[i].length - 1]).all()
    # the first step, the first with wider tables, the prefill, the step after it, and the first with one sequence
    assert len(queued) == 5 * ranks
