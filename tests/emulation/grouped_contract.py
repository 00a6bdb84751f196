"""The part of kernel_contract.py that is about quantized matrices and mixtures of experts."""

from dataclasses import replace

import numpy as np
import pytest

from worker.ops.bfloat16 import NAN, narrow, widen
from worker.ops.cuda import grouped
from worker.ops.cuda.grouped import Form, MatrixAddresses, Result
from worker.ops.cuda.mixture import Mixture
from worker.ops.interface import Geometry
from worker.ops.quantized import Quantized
from worker.ops.reference_weights import MatrixCase, MixtureCase, activate

SILU = Geometry(query_heads=6, kv_heads=2, head_dim=64, block_size=48, norm_epsilon=1e-5)
GELU = replace(SILU, activation="gelu_tanh")
QUANTIZED = {  # outputs, inputs and format. The longest take several rounds of loads in each warp.
    "8 bits in 32s": (3, 5, Quantized(8, 32, 32)),
    "8 bits in 64s": (70, 1216, Quantized(8, 64, 1216)),
    "8 bits in 128s, ordered": (33, 301, Quantized(8, 128, 640, True)),
    "4 bits in 32s, ordered": (17, 96, Quantized(4, 32, 96, True)),
    "4 bits in 64s": (21, 2200, Quantized(4, 64, 2240)),
    "4 bits in 128s": (81, 384, Quantized(4, 128, 384)),
}
MATRICES = QUANTIZED | {"bfloat16": (35, 672, None), "ragged": (7, 45, None)}
EXPERTS = {  # the widths of the model and of an expert, and the formats of the matrices that take them
    "bfloat16": ((64, 32), (None, None)),
    "ragged": ((37, 21), (None, None)),
    "padded": ((136, 40), (Quantized(8, 64, 192), Quantized(8, 32, 64))),
    "ordered": ((64, 50), (Quantized(4, 32, 96, True), Quantized(4, 64, 128, True))),
}


def assert_close(values, expected, share):
    """To within a share of the largest value."""
    np.testing.assert_allclose(widen(values), expected, rtol=0, atol=share * np.abs(expected).max())


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def put_optional(card, array):
    return 0 if array is None else card.put(array)


def put_scratch(card, size):
    """As floats it is NaN, and as integers -1."""
    return card.put(np.full(size, 0xFF, np.uint8)) if size else 0


def put_matrices(card, case, bias=None):
    form = Form(case.outputs, case.inputs, case.form)
    return MatrixAddresses(form, card.put(case.memory), put_optional(card, bias), put_optional(card, case.order))


class LoadedMixture:
    def __init__(self, card, case, rows, geometry=SILU):
        router = card.put(case.router), put_optional(card, case.choice_bias)
        matrices = (put_matrices(card, each) for each in (case.gate, case.up, case.down))
        self._mixture = Mixture(case.count, case.chosen, *router, case.least_sum, *matrices)
        self._card, self._kernels, self._rows, self._norm = card, card.kernels(geometry), rows, card.put(case.norm)
        self._workspace = put_scratch(card, self._mixture.workspace_bytes(rows))

    def launch(self, x, add=False):
        self._kernels.mixture.mix(self._mixture, x, self._rows, self._norm, self._workspace, add)

    def mixed(self, values, add=False):
        x = self._card.put(values)
        self.launch(x, add)
        return self._card.get(x)


class GroupedContract:
    @pytest.fixture(params=["split", "unsplit"])
    def splitting(self, request, monkeypatch):
        monkeypatch.setattr(grouped, "UNSPLIT_WARPS", 0 if request.param == "unsplit" else 1 << 30)

    @pytest.mark.parametrize("name", MATRICES)
    @pytest.mark.parametrize(("rows", "result"), [(1, Result.FLOAT32), (8, Result.ADDED), (43, Result.ADDED)])
    def test_a_grouped_product_rounds_no_weight(self, card, splitting, name, rows, result):
        case = MatrixCase(*MATRICES[name])
        x, bias, before = narrow(draw(rows, case.inputs)), draw(case.outputs), draw(rows, case.outputs)
        weights, out = put_matrices(card, case, bias), card.put(before)
        scratch = put_scratch(card, weights.scratch_bytes(rows))
        card.kernels(SILU).grouped.multiply([weights], card.put(x), rows, scratch, out, result)
        expected = widen(x) @ case.weights[0].T + bias
        assert_close(card.get(out), expected + before if result == Result.ADDED else expected, 2e-5)

    @pytest.mark.parametrize(("name", "geometry"), [*((name, SILU) for name in MATRICES), ("bfloat16", GELU)])
    @pytest.mark.parametrize("rows", [5, 33])
    def test_a_grouped_product_is_gated(self, card, name, geometry, rows):
        gate, up = (MatrixCase(*MATRICES[name], seed=seed) for seed in (1, 2))
        x, bias = narrow(draw(rows, up.inputs)), draw(up.outputs)
        matrices = put_matrices(card, gate), put_matrices(card, up, bias)
        scratch = put_scratch(card, matrices[0].scratch_bytes(rows))
        out = card.put(np.full((rows, up.outputs), NAN, np.uint16))
        card.kernels(geometry).grouped.multiply(matrices, card.put(x), rows, scratch, out)
        expected = activate(widen(x) @ gate.weights[0].T, geometry) * (widen(x) @ up.weights[0].T + bias)
        np.testing.assert_allclose(widen(card.get(out)), expected, rtol=0.005, atol=1e-4)

    @pytest.mark.parametrize("name", QUANTIZED)
    def test_a_band_is_widened_into_its_inputs_order(self, card, name):
        case = MatrixCase(*QUANTIZED[name])
        for outputs in {range(case.outputs), range((case.outputs - 1) // 16 * 16, case.outputs), range(3)}:
            out = card.put(np.full((len(outputs), case.inputs), NAN, np.uint16))
            card.kernels(SILU).grouped.widen(put_matrices(card, case), outputs, out)
            assert (widen(card.get(out)) == widen(narrow(case.weights[0, outputs]))).all()

    @pytest.mark.parametrize("name", [name for name in QUANTIZED if "ordered" not in name])
    def test_a_quantized_table_is_embedded(self, card, name):
        case = MatrixCase(*QUANTIZED[name])
        ids = np.array([case.outputs - 1, 0, 1, -1, case.outputs, -(2**31), 2**31 - 1], np.int32)
        out = card.put(np.full((len(ids), case.inputs), np.nan, np.float32))
        card.kernels(SILU).grouped.embed(put_matrices(card, case), card.put(ids), len(ids), 1.5, out)
        embedded = card.get(out)
        assert (embedded[:3] == 1.5 * case.weights[0, ids[:3]]).all() and not embedded[3:].any()

    @pytest.mark.parametrize("name", EXPERTS)
    @pytest.mark.parametrize(("rows", "add"), [(1, True), (8, False), (70, True)])
    def test_a_mixture_matches_numpy(self, card, splitting, name, rows, add):
        case = MixtureCase(SILU, *EXPERTS[name], count=5, chosen=3)
        x = draw(rows, case.up.inputs)
        x[0] *= 0.003  # where epsilon matters
        assert_close(LoadedMixture(card, case, rows).mixed(x, add) - x * add, case.mixed(x), 0.012)

    @pytest.mark.parametrize(
        ("count", "chosen", "least_sum", "biased"),
        [(1, 1, 0.0, False), (4, 4, None, True), (37, 1, None, False), (70, 6, 0.9, True), (1024, 35, 1e-12, True)],
    )
    def test_each_option_of_the_routing_matches_numpy(self, card, count, chosen, least_sum, biased):
        case = MixtureCase(SILU, (32, 32), (None, None), count, chosen, least_sum=least_sum, biased=biased)
        x = draw(3, 32)
        assert_close(LoadedMixture(card, case, 3).mixed(x), case.mixed(x), 0.012)

    def test_of_equal_experts_the_first_are_taken(self, card):
        case, x = MixtureCase(SILU, *EXPERTS["bfloat16"], count=40, chosen=3, biased=False), draw(35, 64)
        case.router[:] = 0
        assert_close(LoadedMixture(card, case, 35).mixed(x), case.mixed(x), 0.012)

    def test_a_row_that_is_not_finite_spoils_no_other(self, card):
        case, x = MixtureCase(SILU, *EXPERTS["ordered"], count=40, chosen=3), draw(11, 64)
        loaded = LoadedMixture(card, case, 11)
        clean = loaded.mixed(x)
        x[2, 5], x[7] = np.nan, np.inf
        spoiled = loaded.mixed(x)
        assert np.isnan(spoiled[[2, 7]]).all() and (np.delete(spoiled == clean, [2, 7], 0)).all()
