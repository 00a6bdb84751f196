"""Seeded shapes that no model has, through every kernel. test_sanitizers.py runs these under AddressSanitizer."""

import numpy as np
import pytest

from tests.unit import test_quantized_kernels as quantized
from tests.unit import test_tower_kernels as tower
from tests.unit.test_kernels import VERSIONS, Attention, assert_close, linear_results, normal
from worker.ops.interface import Geometry

pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("seed", range(12))]


def test_projections(seed):
    rows, inputs, outputs, threads = np.random.default_rng(seed).integers(1, [60, 200, 100, 5]).tolist()
    x = normal(seed, rows, inputs)
    projected, dense = linear_results("paddle", x, outputs), tower.dense_results("paddle", x, outputs)
    for version in VERSIONS:
        assert_close(linear_results(version, x, outputs, threads), projected, version)
        assert_close(tower.dense_results(version, x, outputs, threads), dense, "bf16")


def test_quantized_projections_and_mixtures(seed):
    random = np.random.default_rng(seed)
    rows, inputs, width, count, threads = random.integers([1, 20, 20, 1, 1], [60, 200, 100, 20, 5]).tolist()
    bits, group, chosen = (8, 4, 0)[seed % 3], 32 << int(random.integers(3)), int(random.integers(count)) + 1
    forms = [quantized.format_of(bits, group, each, has_order=seed % 2) for each in (inputs, width)]
    x = normal(seed, rows, inputs)
    for version in VERSIONS:
        quantized.assert_near(*quantized.projections(version, x, width, forms[0], threads), version)
        quantized.assert_near(*quantized.mixture(version, x, width, count, chosen, forms, threads), version)


def test_paged_attention(seed):
    random = np.random.default_rng(seed)
    group, kv_heads, head_panels, block_panels, threads = random.integers(1, [8, 3, 6, 8, 5]).tolist()
    geometry = Geometry(group * kv_heads, kv_heads, 16 * head_panels, 16 * block_panels, 1e-5, 37 * (seed % 3))
    lengths = random.integers(2, [20, 300]).tolist()
    prefill = {sequence: range(length - 1) for sequence, length in enumerate(lengths)}
    decode = {sequence: range(length - 1, length) for sequence, length in enumerate(lengths)}

    def attended(name):
        attention = Attention(name, geometry, lengths, threads, head_norms=seed % 2)
        return np.concatenate([attention.step(prefill), attention.step(decode)])

    expected = attended("paddle")
    for version in VERSIONS:
        assert_close(attended(version), expected, "bf16")  # KV is bfloat16.


def test_tower_attention(seed):
    rows, heads, pairs, threads = np.random.default_rng(seed).integers(1, [280, 3, 45, 5]).tolist()
    shape = (rows, heads, 2 * pairs, seed % 2)
    expected = tower.attention_result("paddle", *shape)
    for version in VERSIONS:
        assert_close(tower.attention_result(version, *shape, threads), expected, "bf16")
