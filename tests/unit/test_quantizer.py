"""Rounding a matrix as it loads, and loading in bands."""

import logging
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from ipc.errors import Refused
from tests.unit.runner_harness import DATA, Replica
from tests.unit.test_kernels import SMALL, normal
from worker.models import loading
from worker.models.plan import Matrices, Piece, lay_out
from worker.models.quantizer import GROUP, covering, quantize
from worker.ops import choice
from worker.ops.quantized import Quantized
from worker.runner import RunnerContext


@pytest.mark.parametrize(("bits", "error"), [(8, 0.006), (4, 0.087)])
def test_the_error_on_normal_weights(bits, error):
    """Without the refits, that of 4 bits would be 0.091."""
    weights = normal(0, 64, 1000)
    assert (quantize(weights, bits, range(1000), GROUP).weights() - weights).std() < error


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("value", [0, -3, 1e-38, 5e30])
def test_a_group_of_equal_weights_is_kept(bits, value):
    weights = np.full((2, GROUP), value, np.float32)
    np.testing.assert_allclose(quantize(weights, bits, range(GROUP), GROUP).weights(), weights, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("bits", [8, 4])
def test_any_part_of_a_matrix_gets_the_weights_of_the_whole(bits):
    weights = normal(0, 9, 300)
    whole = quantize(weights, bits, range(300), GROUP).weights()
    for rows, kept in [(slice(4, 5), range(64, 128)), (slice(0, 9), range(70, 71)), (slice(2, 7), range(100, 300))]:
        part = quantize(weights[rows][:, covering(kept, 300, GROUP)], bits, kept, GROUP)
        assert (part.weights() == whole[rows][:, kept]).all()


@pytest.mark.parametrize("quantization", [None, "wint4"])
def test_the_weights_do_not_depend_on_the_bands_or_the_threads(monkeypatch, quantization):
    monkeypatch.setattr("tests.unit.runner_harness.page_aligned", lambda size: np.zeros(size, np.uint8))
    folder = DATA / "models" / "tiny-ernie4_5_moe"
    whole = Replica(folder, size=3, quantization=quantization).weights
    monkeypatch.setattr(loading, "BAND_WEIGHTS", 1)
    in_bands = Replica(folder, size=3, threads=3, quantization=quantization).weights
    assert all((whole[rank] == in_bands[rank]).all() for rank in range(3))


def load(folder, weights, form):
    save_file({"big.weight": weights}, folder / "model.safetensors")
    plan, ops = (
        {"big": Matrices([[Piece.whole("big.weight", *weights.shape)]], form, group=GROUP)},
        choice.make_ops("plain", SMALL, 1),
    )
    context = RunnerContext(folder, {}, "cpu:0", 2, None, 16, 16, 1, 1, lambda: None, None)
    memory = np.empty(lay_out(plan, ops.matrix_bytes)[1], np.uint8)
    tracemalloc.start()
    try:
        loading.fill(plan, None, ops, context, memory)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", [None, Quantized(4, GROUP, 512)])
def test_loading_holds_much_less_than_one_matrix_and_shows_progress(tmp_path, monkeypatch, caplog, form):
    monkeypatch.setattr(loading, "BAND_WEIGHTS", 1 << 14)
    monkeypatch.setattr(loading, "REPORT_EVERY_S", 0)
    weights = normal(0, 4096, 512)
    with caplog.at_level(logging.INFO):
        assert load(tmp_path, weights, form) < weights.nbytes / 4
    assert "loaded 50% of" in caplog.text


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_refused_by_name(tmp_path, bad):
    weights = normal(0, 40, 128)
    weights[33, 100] = bad
    with pytest.raises(Refused, match=r"big\.weight has values that are not finite"):
        load(tmp_path, weights, Quantized(4, GROUP, 128))
