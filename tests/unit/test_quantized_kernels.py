"""Quantized matrices, mixtures of experts and windows in every op set, against numpy and against themselves."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from ml_dtypes import bfloat16

from tests.unit.test_kernels import SMALL, VERSIONS, Attention, assert_close, every_version, normal, result
from worker.ops import choice
from worker.ops.interface import Experts, Geometry, Linear, Mlp
from worker.ops.quantized import Quantized
from worker.ops.upload import upload

every_op_set = pytest.mark.parametrize("name", choice.runnable())
ROUNDING = 0.03  # of the largest value, for activations of 8 bits


def format_of(bits, group, inputs, has_order=False):
    """With an order, one group's worth of the columns takes no input."""
    return Quantized(bits, group, inputs + -inputs % group + has_order * group, has_order) if bits else None


def make_stack(ops, seed, count, outputs, inputs, form, order_seed=0):
    """`count` random matrices as one Linear, and their weights as floats."""
    if form is None:
        weights = (normal(seed, count, outputs, inputs) * inputs**-0.5).astype(bfloat16).astype(np.float32)
        memory = np.empty((count, ops.matrix_bytes(outputs, inputs)), np.uint8)
        for matrix, own in zip(weights, memory, strict=True):
            ops.write_matrix(matrix, own)
        return Linear(outputs, inputs, ops.map_matrix(count * outputs, inputs, memory.ravel()), None), weights

    random, levels = np.random.default_rng(seed), 2**form.bits
    codes = random.integers(levels, size=(count, outputs, form.columns), dtype=np.uint8)
    scales = (normal(seed, count, outputs, form.groups) * 3 / levels * inputs**-0.5).astype(np.float16).astype("f4")
    zeros = (random.integers(256, size=scales.shape) * form.zero_unit).astype(np.float32)
    memory = np.full((count, form.matrix_bytes(outputs)), 0xFF, np.uint8)
    for arguments in zip(codes, scales, zeros, memory, strict=True):
        form.write(*arguments)
    orders = np.tile(np.where(np.arange(form.columns) < inputs, np.arange(form.columns), -1), (count, 1))
    if form.has_order:
        orders = np.random.default_rng(order_seed).permuted(orders, axis=1)
    by_column = (codes - zeros.repeat(form.group, 2)) * scales.repeat(form.group, 2)
    weights = np.take_along_axis(by_column, np.argsort(orders)[:, None, -inputs:], 2)
    order = upload(orders.astype(np.int32).ravel()) if form.has_order else None
    return Linear(outputs, inputs, ops.map_bytes(memory.ravel()), None, form, order), weights


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + SMALL.norm_epsilon) * weight


def silu(x):
    return x / (1 + np.exp(-x))


def projections(name, x, outputs, form, threads=2):
    """Each kind of projection of x, and what it should be."""
    ops, (rows, inputs) = choice.make_ops(name, SMALL, threads), x.shape
    (first, [one]), (second, [other]) = (make_stack(ops, seed, 1, outputs, inputs, form) for seed in (2, 3))
    norm, bias, target = normal(1, inputs), normal(4, outputs), np.tile(normal(5, outputs), (rows, 1))
    first, normed = replace(first, bias=upload(bias)), rms_norm(x, norm)
    actual = [
        result(ops, ops.project(upload(x), upload(norm), first)),
        result(ops, ops.project_gated(upload(x), upload(norm), first, second)),
        result(ops, ops.project_into(upload(x), second, upload(target), True)),
        result(ops, ops.project_into(upload(x), second, None, False)),
    ]
    gated = silu(normed @ one.T + bias) * (normed @ other.T)
    return np.stack(actual), np.stack([normed @ one.T + bias, gated, x @ other.T + target, x @ other.T])


def mixture(name, x, width, count, chosen, forms, threads=2, *, biased=True, least_sum=0.0, add=True):
    """What `mix_experts` gives, and what it should."""
    ops, inputs = choice.make_ops(name, SMALL, threads), x.shape[1]
    (gate, gates), (up, ups) = (make_stack(ops, seed, count, width, inputs, forms[0]) for seed in (2, 3))
    down, downs = make_stack(ops, 4, count, inputs, width, forms[1])
    norm, router, bias = normal(1, inputs), normal(5, count, inputs) * inputs**-0.5, biased * normal(6, count) / count
    choice_bias = upload(bias) if biased else None
    experts = Experts(count, chosen, upload(router.ravel()), choice_bias, least_sum, Mlp(gate, up, down))
    actual = result(ops, ops.mix_experts(upload(x), upload(norm), experts, add))

    expected = x * add
    for row, normed in zip(expected, rms_norm(x, norm), strict=True):
        weights = np.exp(router @ normed) / np.exp(router @ normed).sum()
        taken = np.argsort(-weights - bias)[:chosen]
        divisor = 1 if least_sum is None else max(weights[taken].sum(), least_sum)
        for e in taken:
            row += weights[e] / divisor * (downs[e] @ (silu(gates[e] @ normed) * (ups[e] @ normed)))
    return actual, expected


def assert_near(actual, expected, name):
    tolerance = 1e-5 if name == "paddle" else ROUNDING
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@every_op_set
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "group", "has_order"),
    [(1, 3, 1, 32, False), (2, 576, 96, 64, False), (13, 130, 47, 128, False), (37, 75, 100, 32, True)],
)
def test_quantized_projections_match_numpy(name, bits, rows, inputs, outputs, group, has_order):
    form = format_of(bits, group, inputs, has_order)
    for actual, expected in zip(*projections(name, normal(0, rows, inputs), outputs, form), strict=True):
        assert_near(actual, expected, name)


@every_version
@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_codes_and_inputs_overflow_no_sum(version, bits):
    """Integer inputs that reach 127, or that only sum that far, would show a saturated sum as a gross error."""
    ops, form = choice.make_ops(version, SMALL, 1), Quantized(bits, 128, 128)
    codes = np.uint8([0, 2**bits - 1]).repeat(128).reshape(2, 128)
    zeros, memory = np.float32([[2**bits - 1], [0]]), np.empty(form.matrix_bytes(2), np.uint8)
    form.write(codes, np.ones((2, 1), np.float32), zeros, memory)
    patterns = [[1] * 8, [-1] * 8, [1, 1, 0, 0, 1, 1, 0, 0], [1, 0, 0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0, -1, 1]]
    x = np.tile(np.float32(patterns), 16)
    actual = result(ops, ops.project_into(upload(x), Linear(2, 128, ops.map_bytes(memory), None, form), None, False))
    np.testing.assert_allclose(actual, x @ (codes - zeros).T, rtol=0.02)


@every_version
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(version, bad):
    x, forms = normal(0, 3, 70), [format_of(4, 64, 70), format_of(8, 32, 20)]
    x[1, 66] = bad
    with np.errstate(all="ignore"):
        results = [*projections(version, x, 9, forms[0])[0], mixture(version, x, 20, 5, 2, forms, add=False)[0]]
    assert [np.isfinite(each).all(1).tolist() for each in results] == [[True, False, True]] * 5


@every_version
@pytest.mark.parametrize("bits", [8, 4])
def test_a_row_projects_the_same_in_any_batch_on_any_threads(version, bits):
    x, form = normal(0, 120, 200), format_of(bits, 128, 200)
    together, _ = projections(version, x, 41, form, threads=3)
    for rows in range(1, 15):
        part = slice(7 * rows, 8 * rows)
        assert (projections(version, x[part], 41, form, threads=1 + rows % 2)[0] == together[:, part]).all()


@every_op_set
@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_table_gives_its_rows(name, bits):
    ops = choice.make_ops(name, SMALL, 1)
    table, [rows] = make_stack(ops, 0, 1, 37, 75, format_of(bits, 32, 75))
    actual = result(ops, ops.embed(table, upload(np.int32([36, 0, -1, 17, 37])), 2.0))
    assert (actual == 2 * np.stack([rows[36], rows[0], np.zeros(75), rows[17], np.zeros(75)])).all()


@every_op_set
@pytest.mark.parametrize(
    ("rows", "count", "chosen", "bits", "has_order", "options"),
    [
        (1, 1, 1, 0, False, {}),
        (29, 11, 3, 0, False, {"biased": False, "least_sum": None, "add": False}),
        (5, 20, 2, 8, False, {"least_sum": 0.6}),
        (40, 3, 2, 4, True, {"add": False}),
    ],
)
def test_a_mixture_matches_numpy(name, rows, count, chosen, bits, has_order, options):
    forms = [format_of(bits, 32, inputs, has_order) for inputs in (50, 37)]
    assert_near(*mixture(name, normal(0, rows, 50), 37, count, chosen, forms, **options), name)


@every_version
@pytest.mark.parametrize("bits", [0, 4])
def test_a_row_mixes_the_same_in_any_batch_on_any_threads(version, bits):
    x, shape = normal(0, 70, 50), (37, 9, 3, [format_of(bits, 32, inputs) for inputs in (50, 37)])
    together, _ = mixture(version, x, *shape, threads=3)
    for part in (slice(0, 1), slice(3, 5), slice(20, 51)):
        assert (mixture(version, x[part], *shape, threads=1)[0] == together[part]).all()


@every_op_set
def test_a_normalised_branch_joins_the_residual(name):
    ops, x, norm, target = choice.make_ops(name, SMALL, 2), normal(0, 5, 37), normal(1, 37), normal(2, 5, 37)
    actual = result(ops, ops.add_normed(upload(x), upload(norm), upload(target)))
    assert_close(actual, target + rms_norm(x, norm), "float")


@every_op_set
def test_a_gate_may_be_gelu(name):
    ops, x = choice.make_ops(name, replace(SMALL, activation="gelu_tanh"), 1), normal(0, 5, 37)
    (gate, [gates]), (up, [ups]) = (make_stack(ops, seed, 1, 21, 37, None) for seed in (1, 2))
    normed = rms_norm(x, 1)
    y = normed @ gates.T
    expected = y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) * (normed @ ups.T)
    assert_close(result(ops, ops.project_gated(upload(x), paddle.ones([37]), gate, up)), expected, name)


@every_version
@pytest.mark.parametrize("window", [1, 48, 300])
def test_a_window_matches_paddle_and_is_the_same_in_any_chunks(version, window):
    geometry = Geometry(4, 2, 16, 48, 1e-5, window)
    whole = Attention(version, geometry, [620], threads=1).step({0: range(620)})
    assert_close(whole, Attention("paddle", geometry, [620]).step({0: range(620)}), "bf16")  # KV is bfloat16.
    chunked, start = Attention(version, geometry, [620], threads=3), 0
    for size in [1, 46, 1, 1, 206, 1, 1, 45, 1, 1, 250, 1, 1, 64]:
        assert (chunked.step({0: range(start, start + size)}) == whole[start : start + size]).all()
        start += size


def test_a_window_hides_what_came_before_it():
    attention = Attention(VERSIONS[0], Geometry(1, 1, 16, 16, 1e-5, window=20), [40])
    before = attention.step({0: range(40)})
    attention.qkv[0][10] += 1
    changed = (attention.step({0: range(40)}) != before).any(1)
    assert np.flatnonzero(changed).tolist() == [*range(10, 30)]
