"""The ops of a vision tower, in every kernel version that this CPU runs, against Paddle's own ops."""

from unittest.mock import Mock

import ml_dtypes
import numpy as np
import paddle
import pytest

from tests.unit.test_kernels import SMALL, every_version, make_linear, normal, result
from worker.ops.bfloat16 import narrow, widen
from worker.ops.choice import make_ops, runnable
from worker.ops.interface import LayerNorm, Linear


def assert_close(actual, expected, tolerance):
    """Row by row, so that a large row hides no error in a small one."""
    assert np.isfinite(expected).all()
    assert (np.abs(actual - expected).max(-1) <= tolerance * np.abs(expected).max(-1)).all()


def tolerance_of(version):
    return 2e-2 if version.endswith("bf16") else 2e-3


def linear_of(ops, weights):
    memory = np.empty(ops.matrix_bytes(*weights.shape), np.uint8)
    ops.write_matrix(weights, memory)
    return Linear(*weights.shape, ops.map_matrix(*weights.shape, memory), None)


def dense_results(name, x, outputs, threads=2):
    ops = make_ops(name, SMALL, threads)
    x, first = paddle.to_tensor(x), make_linear(ops, 1, outputs, x.shape[1])
    results = [result(ops, ops.dense(x, first, gelu)) for gelu in (None, "erf", "tanh")]
    results.append(result(ops, ops.dense(x, first, onto=paddle.to_tensor(normal(3, x.shape[0], outputs)))))
    results.append(result(ops, ops.dense(ops.dense(x, first), make_linear(ops, 4, outputs, outputs, has_bias=False))))
    return np.stack(results)


def attention_result(name, rows, heads, head_dim, rotates, threads=2):
    ops = make_ops(name, SMALL, threads)
    # This leaves NaN wherever the next call does not write.
    result(ops, ops.attend_all(paddle.full([rows + 300, 3 * heads * head_dim], np.nan), heads, None, list))
    angles = normal(1, rows, head_dim // 2)
    rotation = paddle.to_tensor(np.concatenate([np.cos(angles), np.sin(angles)], axis=1)) if rotates else None
    return result(ops, ops.attend_all(paddle.to_tensor(normal(0, rows, 3 * heads * head_dim)), heads, rotation, list))


@every_version
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 33), (13, 588, 40), (130, 3073, 70)])
def test_dense_matches_paddle(version, rows, inputs, outputs):
    x = normal(0, rows, inputs) * np.geomspace(1e-3, 1e3, rows, dtype=np.float32)[:, None]
    assert_close(dense_results(version, x, outputs), dense_results("paddle", x, outputs), tolerance_of(version))


@every_version
def test_dense_survives_the_largest_sums_and_the_largest_elements(version):
    """Parallel vectors give the largest sum for their lengths, and a lone element is the largest for its vector's."""
    vectors = np.stack([np.ones(4096), -np.ones(4096), np.eye(1, 4096, 5)[0], -np.eye(1, 4096, 5)[0], np.zeros(4096)])
    vectors = vectors.astype(np.float32)
    ops = make_ops(version, SMALL, 1)
    products = result(ops, ops.dense(paddle.to_tensor(vectors), linear_of(ops, vectors)))
    np.testing.assert_allclose(products, vectors @ vectors.T, rtol=1e-3)


@every_version
@pytest.mark.parametrize("gelu", ["erf", "tanh"])
def test_gelu_is_the_named_one_and_holds_far_from_zero(version, gelu):
    x = np.array([*np.linspace(-8, 8, 321), -1e4, -90, 90, 1e4], np.float32)
    ops = make_ops(version, SMALL, 1)
    only_bias = linear_of(ops, np.zeros((len(x), 2), np.float32))
    only_bias = Linear(len(x), 2, only_bias.weight, paddle.to_tensor(x))
    expected = paddle.nn.functional.gelu(paddle.to_tensor(x), gelu == "tanh").numpy()
    np.testing.assert_allclose(result(ops, ops.dense(paddle.ones([1, 2]), only_bias, gelu))[0], expected, 1e-6, 2e-6)


@pytest.mark.parametrize(("rows", "width"), [(1, 5), (50, 1153)])
def test_layer_norm_holds_far_from_zero_and_in_place(rows, width):
    ops = make_ops("plain", SMALL, 2)
    x, weight, bias = normal(0, rows, width) + 100, normal(1, width), normal(2, width)
    norm, expected = LayerNorm(paddle.to_tensor(weight), paddle.to_tensor(bias), 0.01), x.astype(np.float64)
    for _ in range(2):
        deviations = np.sqrt(expected.var(1, keepdims=True) + 0.01)
        expected = (expected - expected.mean(1, keepdims=True)) / deviations * weight + bias
    assert_close(result(ops, ops.layer_norm(ops.layer_norm(paddle.to_tensor(x), norm), norm)), expected, 1e-4)


@every_version
@pytest.mark.parametrize("shape", [(1, 1, 4, True), (257, 2, 72, True), (75, 3, 64, False), (300, 1, 20, False)])
def test_every_row_attends_to_every_row(version, shape):
    assert_close(attention_result(version, *shape), attention_result("paddle", *shape), 3e-2)  # KV is bfloat16.


def test_a_large_picture_reports_progress_within_its_attention():
    results = []
    for name in (runnable()[0], "paddle"):
        ops, reports = make_ops(name, SMALL, 2), Mock()
        results.append(result(ops, ops.attend_all(paddle.to_tensor(normal(0, 2100, 48)), 1, None, reports)))
        assert reports.call_count >= 3
    assert_close(*results, 3e-2)


@every_version
def test_the_threads_change_no_bit(version):
    x = normal(0, 100, 300)
    np.testing.assert_array_equal(dense_results(version, x, 90, 1), dense_results(version, x, 90, 3))
    np.testing.assert_array_equal(*(attention_result(version, 100, 2, 20, True, threads) for threads in (1, 3)))


def test_bfloat16_rounds_as_ml_dtypes_does():
    ties = np.arange(0x3F808000, 0x3F888000, 0x10000, dtype=np.uint32).view(np.float32)
    values = np.concatenate([normal(0, 1000), ties, np.array([0, np.inf, -np.inf, 3.4e38, 1e-40], np.float32)])
    np.testing.assert_array_equal(widen(narrow(values)), values.astype(ml_dtypes.bfloat16).astype(np.float32))
    assert np.isnan(widen(narrow(np.array([0x7FFFFFFF, 0xFF800001], np.uint32).view(np.float32)))).all()
