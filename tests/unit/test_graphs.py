"""The capture logic over the real runner, with the strict replayer as its device."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from ipc.errors import CaptureFailed
from tests.cluster.replayer import BufferChanged, ReplayingRunner, StrictRecorder
from tests.unit.runner_harness import DATA, Replica, Sequence
from worker.graphs import capture_sizes
from worker.ops.upload import overwrite

LLAMA, OCR = DATA / "models" / "tiny-llama", DATA / "models" / "tiny-paddleocr_vl"


def replaying(folder=LLAMA, **options):
    return Replica(folder, runner=ReplayingRunner, max_num_seqs=20, **options)


def started(replica, count):
    sequences = [Sequence() for _ in range(count)]
    replica.step([(sequence, np.arange(2 + 3 * i) + i) for i, sequence in enumerate(sequences)][:12])
    return sequences


@pytest.mark.parametrize("most", [1, 2, 3, 16, 17, 100, 256, 512, 1000])
def test_the_sizes_reach_the_largest_batch_with_little_padding(most):
    sizes = capture_sizes(most)
    assert (sizes[0], sizes[-1]) == (1, most) and len(sizes) < 20
    assert all(a < b <= (2 if a < 16 else 1.5) * a for a, b in pairwise(sizes))


@pytest.mark.parametrize("ranks", [1, 2])
def test_replayed_steps_equal_eager_ones_and_write_the_same_blocks(ranks):
    def run(replica):
        sequences = started(replica, 20)
        counts = [20, 17, 3, 16, 9, 1, 5, 20, 2]  # Each graph has stale rows from a larger batch before.
        return [replica.step([(s, [7 + count + i]) for i, s in enumerate(sequences[-count:])]) for count in counts]

    graphed, eager = replaying(size=ranks), Replica(LLAMA, ranks)
    for actual, expected in zip(run(graphed), run(eager), strict=True):
        assert actual.shape == expected.shape and (actual == expected).all()
    for runner, pool, expected in zip(graphed.runners, graphed.pools, eager.pools, strict=True):
        assert runner.recorder.replayed == [20, 20, 4, 16, 16, 1, 8, 20, 2]
        assert (pool[:, :, 1:] == expected[:, :, 1:]).all()


def test_a_failed_capture_is_named_as_such_with_its_cause(monkeypatch):
    def fail(recorder, run):
        raise OSError("operation not permitted when stream is capturing")

    monkeypatch.setattr(StrictRecorder, "capture", fail)
    with pytest.raises(CaptureFailed, match="OSError: operation not permitted"):
        replaying()


def test_a_restart_captures_again_and_spoils_no_live_block():
    first = replaying()
    sequences, before = started(first, 3), first.pools[0].copy()
    restarted = replaying(weights=first.weights, pools=first.pools)
    assert (restarted.pools[0][:, :, 1:] == before[:, :, 1:]).all()
    batch = first.batch([(sequence, [5]) for sequence in sequences])
    assert (restarted.runners[0].forward(batch).copy() == first.runners[0].forward(batch)).all()
    assert restarted.runners[0].recorder.replayed == [4]


def test_prefill_pictures_and_steps_without_logits_run_eagerly():
    replica = replaying(OCR)
    (runner,), (first, second) = replica.runners, started(replica, 2)
    replica.step([(first, [5]), (second, [5, 6])])
    replica.step([(first, [5])], logits="none")
    hidden = runner.encode(np.zeros((56, 56, 3), np.uint8))[:1]
    runner.forward(replace(replica.batch([(first, [5])]), embedded_rows=np.int32([0]), embeddings=hidden))
    assert runner.recorder.replayed == []


def test_a_replay_takes_the_positions_that_follow_a_picture():
    def run(replica, grid):
        batch = replica.batch([(sequence, [5]) for sequence in started(replica, 3)])
        return replica.runners[0].forward(replace(batch, grid_positions=grid)).copy()

    graphed, grid = replaying(OCR), np.int32([[1, 3, 4]] * 3)
    actual = run(graphed, grid)
    assert graphed.runners[0].recorder.replayed == [4]
    assert (actual == run(Replica(OCR), grid)).all() and (actual != run(Replica(OCR), None)).any()


@pytest.mark.parametrize("change", ["moved", "reshaped", "pool"])
def test_the_replayer_fails_if_a_captured_buffer_changes(change):
    replica = replaying()
    (runner,), (sequence,) = replica.runners, started(replica, 1)
    if change == "pool":
        runner._caches[1].keys._share_buffer_to(runner._caches[0].keys)
    elif change == "reshaped":
        runner.recorder.overwrite = lambda buffer, array: overwrite(buffer, array).unsqueeze_(0)[0]
    else:
        runner.recorder.overwrite = lambda buffer, array: (buffer.clone()._share_buffer_to(buffer), buffer)[1]
    with pytest.raises(BufferChanged):
        replica.step([(sequence, [5])])
