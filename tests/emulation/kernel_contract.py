"""What the CUDA kernels must do, on a real card and on the emulated one. A subclass gives the fixture `card`."""

from dataclasses import replace

import numpy as np
import pytest

from tests.emulation.grouped_contract import GroupedContract, assert_close
from tests.emulation.sampling_contract import SamplingContract
from worker.ops.bfloat16 import NAN, narrow, widen
from worker.ops.cuda import kernels
from worker.ops.cuda.kernels import Matrix, Paging, Product, parts_floats
from worker.ops.interface import Geometry
from worker.ops.reference import AttentionCase
from worker.ops.reference_weights import activate, rms_norm

GROUPED = Geometry(query_heads=6, kv_heads=2, head_dim=64, block_size=48, norm_epsilon=1e-5)
WIDE_GROUP = Geometry(query_heads=17, kv_heads=1, head_dim=16, block_size=16, norm_epsilon=1e-6)
UNGROUPED = Geometry(query_heads=2, kv_heads=2, head_dim=128, block_size=64, norm_epsilon=1e-6)
GEMMA = Geometry(2, 1, head_dim=256, block_size=32, norm_epsilon=1e-5, window=21, activation="gelu_tanh")
MIXED = [range(1), range(5, 5), range(37), range(130, 131), range(47, 50), range(90, 107), range(0)]
DECODE = [range(length, length + 1) for length in (0, 1, 2, 3, 14, 15, 16, 17, 63, 64, 333)]


class LoadedCase:
    """A case's arrays on a card. Those that the kernels must fill start as NaN."""

    def __init__(self, card, geometry, case, pool=None):
        rows, self.card, self.case, self.kernels = case.rows, card, case, card.kernels(geometry)
        arrays = map(card.put, (rows.positions, rows.starts, rows.block_tables))
        self.paging = Paging(*arrays, len(rows.positions), *rows.block_tables.shape)
        self.pool = pool or card.put(case.pool)
        self.cache = (self.pool, self.pool + case.pool[0].nbytes)
        norms = 0 if case.head_norms is None else card.put(case.head_norms)
        self.inputs = (card.put(case.qkv), norms, card.put(case.rotation))
        heads = np.full((self.paging.rows, geometry.query_heads * geometry.head_dim), NAN, np.uint16)
        self.queries, self.out = card.put(heads), card.put(heads)
        floats = parts_floats(geometry, self.paging.rows, self.paging.sequences)
        self.scratch = card.put(np.full(floats, np.nan, np.float32))

    def store_kv(self):
        self.kernels.store_kv(self.paging, *self.cache, *self.inputs, self.queries)

    def attend(self):
        self.kernels.attend(self.paging, *self.cache, self.queries, self.scratch, self.out, self.case.slides)

    def check(self):
        return self.case.check(self.card.get(self.pool), self.card.get(self.out))


class LoadedProduct:
    """Random operands of a matmul on a card, and what numpy makes of them."""

    def __init__(self, card, sizes, has_bias):
        self._card, self._sizes, self._has_bias, self._random = card, sizes, has_bias, np.random.default_rng(0)
        self.x, self.norm = self.draw(sizes.rows, sizes.inputs), self.draw(sizes.inputs)
        self.x[0] *= 0.003  # where epsilon matters
        self.normed = self.x / np.sqrt((self.x**2).mean(1, keepdims=True) + GROUPED.norm_epsilon) * self.norm

    def draw(self, *shape):
        return self._random.standard_normal(shape, np.float32)

    def matrix(self, x):
        """A new matrix on the card, and its product with `x`."""
        _, inputs, outputs = self._sizes
        weights, bias = narrow(self.draw(outputs, inputs) / inputs**0.5), self.draw(outputs) * self._has_bias
        matrix = Matrix(self._card.put(weights), self._card.put(bias) if self._has_bias else 0)
        return matrix, x @ widen(weights).T + bias

    def output(self):
        return self._card.put(np.full((self._sizes.rows, self._sizes.outputs), NAN, np.uint16))


GATES = pytest.mark.parametrize("geometry", [GROUPED, GEMMA], ids=["silu", "gelu"])
PRODUCTS = pytest.mark.parametrize(
    ("sizes", "has_bias"), [(Product(1, 8, 3), True), (Product(3, 168, 21), False), (Product(8, 2200, 16), True)]
)


class KernelContract(GroupedContract, SamplingContract):
    @PRODUCTS
    def test_a_few_rows_are_normed_and_projected(self, card, sizes, has_bias):
        loaded = LoadedProduct(card, sizes, has_bias)
        (matrix, expected), out = loaded.matrix(loaded.normed), loaded.output()
        card.kernels(GROUPED).project_few(sizes, card.put(loaded.x), card.put(loaded.norm), matrix, out)
        assert_close(card.get(out), expected, 0.008)

    @PRODUCTS
    @GATES
    def test_a_few_rows_are_gated(self, card, geometry, sizes, has_bias):
        loaded = LoadedProduct(card, sizes, has_bias)
        (gate, gates), (up, ups), out = loaded.matrix(loaded.normed), loaded.matrix(loaded.normed), loaded.output()
        card.kernels(geometry).project_few_gated(sizes, card.put(loaded.x), card.put(loaded.norm), gate, up, out)
        assert_close(card.get(out), activate(gates, geometry) * ups, 0.01)

    @PRODUCTS
    @pytest.mark.parametrize("add", [True, False])
    def test_a_few_rows_are_projected_into_the_residual(self, card, sizes, has_bias, add):
        loaded = LoadedProduct(card, sizes, has_bias)
        x, before = narrow(loaded.x), loaded.draw(sizes.rows, sizes.outputs)
        (matrix, product), target = loaded.matrix(widen(x)), card.put(before)
        card.kernels(GROUPED).project_few_into(sizes, card.put(x), matrix, target, add)
        assert_close(card.get(target), product + before if add else product, 1e-5)

    @pytest.mark.parametrize("elements", [1, 1024, 2309])
    def test_the_residual_sum_is_exact(self, card, elements):
        product, before = np.random.default_rng(0).standard_normal((2, elements), np.float32)
        target = card.put(before)
        card.kernels(GROUPED).add_residual(card.put(narrow(product)), target, elements)
        assert (card.get(target) == before + widen(narrow(product))).all()

    @pytest.mark.parametrize("geometry", [GROUPED, WIDE_GROUP, UNGROUPED], ids=["grouped", "wide", "ungrouped"])
    @pytest.mark.parametrize(("chunks", "head_norms"), [(MIXED, True), (DECODE, False)], ids=["mixed", "decode"])
    @pytest.mark.parametrize("most_parts", [1, 3, kernels.MOST_PARTS])
    def test_the_kv_write_and_attention_match_numpy(self, card, monkeypatch, geometry, chunks, head_norms, most_parts):
        monkeypatch.setattr(kernels, "MOST_PARTS", most_parts)
        loaded = LoadedCase(card, geometry, AttentionCase(geometry, chunks, head_norms=head_norms))
        loaded.store_kv()
        loaded.attend()
        assert loaded.check() < 0.015

    @pytest.mark.parametrize(
        "geometry", [GEMMA, *(replace(GROUPED, window=window) for window in (1, 48))], ids=["wide heads", "1", "48"]
    )
    @pytest.mark.parametrize("most_parts", [1, 3])
    def test_a_sliding_layer_sees_only_its_window(self, card, monkeypatch, geometry, most_parts):
        monkeypatch.setattr(kernels, "MOST_PARTS", most_parts)
        for slides in (True, False):
            loaded = LoadedCase(card, geometry, AttentionCase(geometry, MIXED + DECODE[5:], slides=slides))
            loaded.store_kv()
            loaded.attend()
            assert loaded.check() < 0.015

    def test_blocks_before_the_window_are_not_read(self, card):
        case = AttentionCase(GEMMA, [range(116, 120)], slides=True)
        case.pool[:, case.rows.block_tables[0, :3]] = NAN  # The first row sees from 96 on.
        loaded = LoadedCase(card, GEMMA, case)
        loaded.store_kv()
        loaded.attend()
        assert np.isfinite(widen(card.get(loaded.out))).all()

    def test_nan_in_one_sequence_reaches_no_other(self, card):
        case = AttentionCase(GROUPED, [range(20, 22)] * 3)
        case.pool[:, case.rows.block_tables[1]] = NAN
        loaded = LoadedCase(card, GROUPED, case)
        loaded.store_kv()
        loaded.attend()
        spoiled = np.isnan(widen(card.get(loaded.out)))
        assert spoiled[2:4].all() and not spoiled[[0, 1, 4, 5]].any()

    @pytest.mark.parametrize(("rows", "width"), [(1, 1), (5, 37), (3, 576)])
    def test_the_norm_matches_numpy(self, card, rows, width):
        x, weight = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((rows, width), width))
        x[0] *= 0.003  # where epsilon matters
        out = card.put(np.zeros((rows, width), np.uint16))
        card.kernels(GROUPED).rms_norm(card.put(x), card.put(weight), out, rows, width)
        expected = rms_norm(x, weight, GROUPED)
        np.testing.assert_allclose(widen(card.get(out)), expected, rtol=0.005)
        target = card.put(x[::-1])
        card.kernels(GROUPED).add_normed(card.put(x), card.put(weight), target, rows, width)
        assert_close(card.get(target), x[::-1] + expected, 1e-5)

    @GATES
    def test_the_gate_holds_far_from_zero(self, card, geometry):
        gates = narrow(np.array([-1e30, -200, -20, -3, -0.5, 0, 0.5, 3, 20, 200, 1e30] * 13))
        up, out = narrow(np.linspace(-2, 2, len(gates))), card.put(np.zeros_like(gates))
        card.kernels(geometry).gate(card.put(gates), card.put(up), out, len(gates))
        expected = activate(widen(gates), geometry) * widen(up)
        np.testing.assert_allclose(widen(card.get(out)), expected, rtol=0.005, atol=1e-25)
