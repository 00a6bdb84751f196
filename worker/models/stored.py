"""A rank's tensors on its device, from the host's shared memory."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from worker.models.loading import fill
from worker.models.plan import Matrices, Plan, Vector, lay_out
from worker.models.schemes import Quantization
from worker.ops.interface import Linear, Ops
from worker.ops.upload import place_weights
from worker.runner import RunnerContext


@dataclass(frozen=True)
class Stored:
    vectors: dict[str, Tensor]
    linears: dict[str, Linear]


def map_plan(plan: Plan, quantization: Quantization | None, ops: Ops, context: RunnerContext) -> Stored:
    """Only the first worker on a host to ask for the tensors opens the checkpoint."""
    places, size = lay_out(plan, ops.matrix_bytes)
    memory = context.shared_weights(size, partial(fill, plan, quantization, ops, context))
    vectors = {
        name: place_weights(memory[places[name]].view(np.float32))
        for name, entry in plan.items()
        if isinstance(entry, Vector)
    }
    linears = {
        name: _map_matrices(entry, ops, memory[places[name]], vectors.get(f"{name}.bias"))
        for name, entry in plan.items()
        if isinstance(entry, Matrices)
    }
    return Stored(vectors, linears)


def _map_matrices(matrices: Matrices, ops: Ops, memory: NDArray[np.uint8], bias: Tensor | None) -> Linear:
    (outputs, inputs), form = matrices.shape, matrices.quantized
    if form is None:
        return Linear(outputs, inputs, ops.map_matrix(len(matrices.stack) * outputs, inputs, memory), bias)
    weights, orders = np.split(memory, [matrices.weights_bytes(ops.matrix_bytes)])
    order = place_weights(orders.view(np.int32)) if form.has_order else None
    return Linear(outputs, inputs, ops.map_bytes(weights), bias, form, order)
