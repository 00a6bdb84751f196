"""Made-up matrices and mixtures of experts, and what an op set must make of them, by numpy. This needs no Paddle."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker.ops.bfloat16 import narrow, widen
from worker.ops.interface import Geometry
from worker.ops.quantized import Quantized
from worker.ops.reference import TOLERANCE

Floats = NDArray[np.float32]


class MatrixCase:
    """`count` matrices of one shape, as a `Linear` holds them. Columns without an input have codes like any other."""

    def __init__(self, outputs: int, inputs: int, form: Quantized | None, count: int = 1, seed: int = 0) -> None:
        self.outputs, self.inputs, self.form = outputs, inputs, form
        self.order: NDArray[np.int32] | None = None
        random = np.random.default_rng(seed)
        if form is None:
            stored = narrow(random.standard_normal((count, outputs, inputs), np.float32) / inputs**0.5)
            self.memory, self.weights = stored.view(np.uint8).ravel(), widen(stored)
            return
        orders = np.tile(np.arange(form.columns, dtype=np.int32), (count, 1))
        if form.has_order:  # It does not depend on the seed, as a gate and its up share it.
            orders = np.random.default_rng(0).permuted(orders, axis=1)
            self.order = np.where(orders < inputs, orders, -1).ravel()
        top, groups = 2**form.bits, (count, outputs, form.groups)
        codes = random.integers(0, top, (count, outputs, form.columns), np.uint8)
        zeros = (random.integers(0, 256, groups) * form.zero_unit).astype(np.float32)
        scales = widen(narrow(random.uniform(1, 4, groups) / top / inputs**0.5))
        self.memory = np.empty(count * form.matrix_bytes(outputs), np.uint8)
        for each in zip(codes, scales, zeros, self.memory.reshape(count, -1), strict=True):
            form.write(*each)
        by_column = (codes - zeros.repeat(form.group, 2)) * scales.repeat(form.group, 2)
        self.weights = np.take_along_axis(by_column, np.argsort(orders)[:, None, :inputs], 2)


class MixtureCase:
    def __init__(
        self,
        geometry: Geometry,
        sizes: tuple[int, int],
        forms: tuple[Quantized | None, Quantized | None],
        count: int,
        chosen: int,
        *,
        least_sum: float | None = 0.0,
        biased: bool = True,
    ) -> None:
        """`sizes` and `forms` are for the inputs of the gate, and then for those of the down."""
        self._geometry, self.count, self.chosen, self.least_sum = geometry, count, chosen, least_sum
        (hidden, width), random = sizes, np.random.default_rng(0)
        self.gate, self.up = (MatrixCase(width, hidden, forms[0], count, seed) for seed in (1, 2))
        self.down = MatrixCase(hidden, width, forms[1], count, 3)
        self.norm: NDArray[Any] = 1 + random.standard_normal(hidden, np.float32) / 4
        self.router = random.standard_normal((count, hidden), np.float32) / hidden**0.5
        self.choice_bias = random.random(count, np.float32) / count if biased else None

    def mixed(self, x: Floats) -> Floats:
        normed = rms_norm(x, self.norm, self._geometry)
        logits = normed @ self.router.T
        weights = np.exp(logits - logits.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        scores = weights if self.choice_bias is None else weights + self.choice_bias
        np.put_along_axis(weights, np.argsort(-scores, kind="stable")[:, self.chosen :], 0, 1)
        if self.least_sum is not None:
            weights /= np.maximum(weights.sum(1, keepdims=True), self.least_sum)
        activated = activate(normed @ self.gate.weights.mT, self._geometry) * (normed @ self.up.weights.mT)
        mixed: Floats = np.einsum("re,erh->rh", weights, activated @ self.down.weights.mT)
        return mixed


def rms_norm(x: Floats, weight: Floats, geometry: Geometry) -> Floats:
    normed: Floats = x / np.sqrt((x * x).mean(-1, keepdims=True) + geometry.norm_epsilon) * weight
    return normed


def activate(gates: Floats, geometry: Geometry) -> Floats:
    x = gates.astype(np.float64)
    inner = x / 2 if geometry.activation == "silu" else (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)
    activated: Floats = (x * (1 + np.tanh(inner)) / 2).astype(np.float32)
    return activated


def compare(what: str, values: NDArray[Any], expected: Floats) -> float:
    """Raise unless they differ only by rounding. Give the relative difference."""
    error = float(np.abs(widen(values) - expected).max() / np.abs(expected).max())
    if not error < TOLERANCE:
        raise ArithmeticError(f"{what} differs from numpy's by {error:.1%} of its largest value")
    return error
