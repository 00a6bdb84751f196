"""The bytes of each rank's weights as the built-in runner packs them, from a model's config alone."""

import os
from importlib.util import find_spec
from typing import Any

from worker.models.decoder_plan import decoder_plan
from worker.models.plan import MatrixBytes, lay_out
from worker.models.spec import describe
from worker.models.tower_plan import tower_plan
from worker.ops import layout


def packed_bytes(model_config: dict[str, Any], device: str, ranks: int) -> list[int]:
    """By rank. `device` is the kind: cpu, gpu or xpu."""
    spec, matrix_bytes = describe(model_config), _matrix_bytes(device)
    tower = tower_plan(spec.family.vision, spec.hidden_size, model_config) if spec.family.vision else {}
    plans = (decoder_plan(spec, rank, ranks) | (tower if rank == 0 else {}) for rank in range(ranks))
    return [lay_out(plan, matrix_bytes)[1] for plan in plans]


def _matrix_bytes(device: str) -> MatrixBytes:
    """`Ops.matrix_bytes` of the op set that a worker will choose. The op sets themselves import Paddle."""
    if device != "cpu":
        return lambda outputs, inputs: 2 * outputs * inputs
    if os.environ.get("PADDOCK_KERNELS") == "paddle" or not find_spec("worker.ops.native._kernels"):
        return lambda outputs, inputs: 4 * outputs * inputs
    return layout.matrix_bytes
