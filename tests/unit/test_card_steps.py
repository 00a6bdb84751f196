"""A card's whole step on the CPU: tokens are drawn where the logits are, and a GPU's steps overlap."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import paddle
import pytest

from ipc.sampling import Sampling
from launcher.frontend.dialects.completions.schema import MAX_TOP_LOGPROBS
from tests.emulation import backends
from tests.emulation.kernel_contract import GROUPED
from tests.emulation.sampling_contract import plain_draws
from tests.emulation.stream import EmulatedStream
from tests.unit.runner_harness import DATA, Replica, Sequence
from tests.unit.sampling import assert_same_tokens, plan_draws
from tests.unit.test_card_ops import RUNNERS, bfloat16  # noqa: F401
from worker import sampler, trials
from worker.ops.cuda import sampling, transfers
from worker.ops.cuda.sampling import SamplingKernels
from worker.ops.cuda.transfers import Transfers
from worker.ops.reference_draws import SamplingCase

pytestmark = pytest.mark.usefixtures("bfloat16")
QWEN = DATA / "models" / "tiny-qwen3"
SETTINGS = [Sampling(), Sampling(1, 0, 1.0, top_p=0.8, logprobs=3), Sampling(2, 0, 1.5, top_k=9, logprobs=0)]


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(backends, "EmulatedStream", lambda only=EmulatedStream(): only)  # noqa: B008
    return backends.EmulatedStream()


def on_all_ranks(replica, work):
    with ThreadPoolExecutor(len(replica.runners)) as threads:
        return list(threads.map(work, replica.runners))


def launch(replica, batch, draws):
    first = replica.runners[0]
    return on_all_ranks(replica, lambda runner: runner.launch(batch, draws if runner is first else None))


def finish(finishes):
    drawn, *others = (each() for each in finishes)
    assert not any(others)
    return drawn


@pytest.mark.parametrize(("card", "ranks"), [("gpu", 1), ("gpu", 2), ("xpu", 1), ("xpu", 2)])
def test_launched_steps_draw_what_numpy_does_from_the_logits_of_forward(card, ranks):
    """A GPU gets each step before the last is finished. The sequences change places, and a prompt joins them."""
    ours, theirs = (Replica(QWEN, ranks, runner=RUNNERS[card], max_num_seqs=4) for _ in range(2))
    overlaps, vocab_size = ours.runners[0].overlaps, sum(ours.runners[0]._vocab_shares)
    assert overlaps == (card == "gpu")
    sequences = {replica: [Sequence() for _ in SETTINGS] for replica in (ours, theirs)}
    tokens, last_order, running = [[3, 4, 5], [6, 7], [300, 9]], [], []
    for order in ([0, 1], [1, 0], [0, 1, 2], [2, 0, 1], [1]):
        known = [tokens[i][sequences[theirs][i].length :] for i in order]
        awaited = [
            [-1 - last_order.index(i)] if overlaps and i in last_order else own
            for i, own in zip(order, known, strict=True)
        ]
        draws = plan_draws([(SETTINGS[i], tokens[i], 1, None) for i in order])
        logits = theirs.step([(sequences[theirs][i], own) for i, own in zip(order, known, strict=True)])
        batch = ours.batch([(sequences[ours][i], own) for i, own in zip(order, awaited, strict=True)])
        running.append((draws, launch(ours, batch, draws), expected := sampler.sample(logits, draws)))
        for i, token in zip(order, expected.ids.tolist(), strict=True):
            tokens[i].append(token)
        last_order = order
        while len(running) > (overlaps and order != [1]):
            draws, finishes, expected = running.pop(0)
            assert_same_tokens(draws, finish(finishes), expected, vocab_size)
    for pool, expected in zip(ours.pools, theirs.pools, strict=True):
        assert (pool[:, :, 1:] == expected[:, :, 1:]).all()
    assert card == "xpu" or ours.runners[-1].recorder.replayed == [2, 4, 1]


def test_a_gpus_launch_waits_for_nothing_and_only_what_was_asked_for_leaves_the_card(stream, monkeypatch):
    replica, sequences = Replica(QWEN, runner=RUNNERS["gpu"], max_num_seqs=2), [Sequence(), Sequence()]
    (runner,), waits = replica.runners, stream.waits
    for name in ("numpy", "cpu"):
        monkeypatch.setattr(paddle.Tensor, name, None)
    monkeypatch.setattr("worker.ops.upload.overwrite", None)  # It waits.
    finishes, sizes = [], []
    for tokens, logits, draws in [
        ([1, 2], "none", None),
        ([3, 4], "last", plain_draws(2)),
        ([-1], "last", plain_draws(2, logprobs=3)),
    ]:
        finishes.append(runner.launch(replica.batch([(each, tokens) for each in sequences], logits), draws))
        sizes.append(stream.fetched_bytes - sum(sizes))
    assert stream.waits == waits and sizes == [0, 2 * 4, 2 * 4 * (2 + 2 * 3)]
    calls = replica.progress_calls
    assert [each() is None for each in finishes] == [True, False, False]
    assert (stream.waits, replica.progress_calls) == (waits + 3, calls + 3)


@pytest.mark.parametrize(
    ("card", "token", "draws", "words"),
    [
        ("gpu", -2, plain_draws(1), "a row of logits of the last step"),
        ("xpu", -1, plain_draws(1), "a row of logits of the last step"),
        ("gpu", 1, plain_draws(2), "one draw for each row"),
        ("gpu", 1, plain_draws(1, logprobs=MAX_TOP_LOGPROBS + 1), f"at most {MAX_TOP_LOGPROBS} alternatives"),
    ],
)
def test_a_step_that_would_reach_outside_a_buffer_is_refused(card, token, draws, words):
    replica, sequence = Replica(QWEN, runner=RUNNERS[card], max_num_seqs=1), Sequence()
    replica.runners[0].launch(replica.batch([(sequence, [1])]), plain_draws(1, logprobs=MAX_TOP_LOGPROBS))()
    with pytest.raises(ValueError, match=words):
        replica.runners[0].launch(replica.batch([(sequence, [token])]), draws)


def test_pinned_memory_is_reused_but_never_while_a_step_may_need_it(monkeypatch):
    monkeypatch.setattr(transfers, "CHUNK_BYTES", 256)
    stream, card, random = EmulatedStream(), np.zeros(1000, np.uint8), np.random.default_rng(0)
    copies, running = Transfers(stream), []
    for _ in range(300):
        for size in random.integers(0, 1000, 3):
            copies.send(card.ctypes.data, sent := random.integers(0, 256, size, np.uint8))
        running.append((sent, copies.fetch(card.ctypes.data, len(sent)), copies.end_step()))
        if len(running) == 2:
            sent, fetched, wait = running.pop(0)
            wait()
            assert (fetched == sent).all()
    assert len(stream.pinned) <= 2 * 4 * 3  # the steps, their copies, and the sizes of chunk


def test_the_double_of_a_stream_notices_pinned_memory_that_is_reused_early():
    stream, card = EmulatedStream(), np.zeros(1, np.uint8)
    pinned = stream.pin(1)
    stream.to_card(card.ctypes.data, pinned)
    pinned += 1
    with pytest.raises(AssertionError, match="reused"):
        stream.mark()()


@pytest.mark.parametrize("open_card", [backends.open_gpu, backends.open_xpu])
def test_the_samplers_trial_passes(monkeypatch, open_card):
    monkeypatch.setattr(trials, "GEOMETRY", GROUPED)
    monkeypatch.setattr(trials, "open_backend", open_card)
    assert "numpy's tokens" in trials.sampling("gpu:0")


@pytest.mark.parametrize("fault", ["seed", "edits", "fill_in"])
def test_the_samplers_trial_notices_a_fault(monkeypatch, fault):
    monkeypatch.setattr(trials, "GEOMETRY", GROUPED)
    monkeypatch.setattr(trials, "open_backend", backends.open_gpu)
    right = sampling.join_draws

    def spoiled(draws):
        rows = draws.rows.copy()
        rows[fault] //= 2
        return right(replace(draws, rows=rows))

    if fault == "fill_in":
        monkeypatch.setattr(SamplingKernels, fault, lambda *_: None)
    else:
        monkeypatch.setattr(sampling, "join_draws", spoiled)
    with pytest.raises(ArithmeticError):
        trials.sampling("gpu:0")


@pytest.mark.parametrize("shift", [-2e-5, 2e-5])
def test_rounding_cannot_change_a_token_of_the_samplers_trial(monkeypatch, shift):
    case = SamplingCase()
    drawn = sampler.sample(case.logits, case.draws)
    monkeypatch.setattr(sampler, "uniform", partial(lambda right, *key: right(*key) + shift, sampler.uniform))
    case.check(drawn)
