"""Runs the cases of reference_weights.py on an op set. Each comparison raises, or gives the relative difference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from worker.ops.bfloat16 import narrow, widen
from worker.ops.interface import Experts, Geometry, Linear, Mlp, Ops
from worker.ops.quantized import Quantized
from worker.ops.reference_weights import MatrixCase, MixtureCase, compare
from worker.ops.upload import upload

ROWS = (3, 20, 140)  # A GPU uses a different kernel for each of these.


def compare_quantized(ops: Ops) -> float:
    """Products and embeddings, at both widths, with padded columns and with an order."""
    table, errors = MatrixCase(70, 200, Quantized(8, 64, 256)), []
    for case in (table, MatrixCase(70, 200, Quantized(4, 64, 256, True))):
        linear = linear_of(ops, case)
        for rows in ROWS:
            x = _draw(rows, case.inputs)
            product = _read(ops, ops.project_into(upload(x), linear, None, False))
            errors.append(compare("a quantized product", product, x @ case.weights[0].T))
    ids = np.array([69, 0, 17], np.int32)
    embedded = _read(ops, ops.embed(linear_of(ops, table), upload(ids), 3.0))
    return max(*errors, compare("a quantized embedding", embedded, 3 * table.weights[0, ids]))


def compare_mixtures(ops: Ops, geometry: Geometry) -> float:
    """Of bfloat16 experts, and of 4-bit ones."""
    errors = []
    for forms in ((None, None), (Quantized(4, 64, 128), Quantized(4, 64, 64))):
        case = MixtureCase(geometry, (128, 64), forms, count=6, chosen=2)
        experts, norm = experts_of(ops, case), upload(case.norm)
        for rows in ROWS[:2]:
            x = _draw(rows, case.up.inputs)
            mixed = _read(ops, ops.mix_experts(upload(x), norm, experts, False))
            errors.append(compare("a mixture of experts", mixed, case.mixed(x)))
    return max(errors)


def linear_of(ops: Ops, case: MatrixCase) -> Linear:
    if case.form:
        order = None if case.order is None else upload(case.order)
        return Linear(case.outputs, case.inputs, ops.map_bytes(case.memory), None, case.form, order)
    rows = case.weights.reshape(-1, case.inputs)
    memory = np.empty(ops.matrix_bytes(len(rows), case.inputs), np.uint8)
    ops.write_matrix(rows, memory)
    return Linear(case.outputs, case.inputs, ops.map_matrix(len(rows), case.inputs, memory), None)


def experts_of(ops: Ops, case: MixtureCase) -> Experts:
    mlps = Mlp(*(linear_of(ops, each) for each in (case.gate, case.up, case.down)))
    choice_bias = None if case.choice_bias is None else upload(case.choice_bias)
    return Experts(case.count, case.chosen, upload(case.router.ravel()), choice_bias, case.least_sum, mlps)


def _draw(rows: int, width: int) -> NDArray[np.float32]:
    return widen(narrow(np.random.default_rng(rows).standard_normal((rows, width), np.float32)))


def _read(ops: Ops, result: Tensor) -> NDArray[Any]:
    ops.wait()
    return result.numpy()
