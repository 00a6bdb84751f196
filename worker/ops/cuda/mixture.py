"""A mixture of experts on raw addresses. Its launches depend on the number of rows alone. grouped.py has the terms."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from worker.ops.cuda.grouped import GroupedKernels, MatrixAddresses, SlotRoutes, tile_height
from worker.ops.cuda.programs import Load, Program, float_argument, float_constant, rows_grid, warps_grid
from worker.ops.interface import Geometry

MOST_EXPERTS = 1024  # as in worker/models/expert_spec.py
ROUTER_TILE = 4  # the rows, and the experts, whose logits one thread block computes
_ALIGNMENT = 256

Norm = Callable[[int, int, int, int, int], None]  # as `Kernels.rms_norm`


class _Workspace(NamedTuple):
    """A number for each of a mixture's temporary arrays: its size, or its address."""

    logits: int
    experts: int
    shares: int
    sorted_slots: int
    tiles: int
    normed: int
    arranged: int
    activated: int
    products: int


class Mixture(NamedTuple):
    """An `Experts`, with addresses for its tensors."""

    expert_count: int
    chosen: int
    router: int
    choice_bias: int
    least_sum: float | None
    gate: MatrixAddresses
    up: MatrixAddresses
    down: MatrixAddresses

    def workspace_bytes(self, rows: int) -> int:
        """It never shrinks as the rows grow, so the size for the most rows is enough for any step."""
        return _offsets(self, rows)[-1]


def experts_program(geometry: Geometry) -> Program:
    epsilon = float_constant(geometry.norm_epsilon)
    return Program.of(
        geometry, ("experts.cu",), NORM_EPSILON=epsilon, MOST_EXPERTS=MOST_EXPERTS, ROUTER_TILE=ROUTER_TILE
    )


class MixtureKernels:
    def __init__(self, geometry: Geometry, load: Load, grouped: GroupedKernels, rms_norm: Norm) -> None:
        self._program, self._load, self._grouped, self._rms_norm = experts_program(geometry), load, grouped, rms_norm

    def mix(self, mixture: Mixture, x: int, rows: int, norm: int, workspace: int, add: bool) -> None:
        """As `Ops.mix_experts`. The result replaces `x`."""
        at = _Workspace(*(workspace + offset for offset in _offsets(mixture, rows)[:-1]))
        width, slots, multiply = mixture.up.form.inputs, rows * mixture.chosen, self._grouped.multiply
        routes = self._route(mixture, x, rows, norm, at)
        self._rms_norm(x, norm, at.normed, rows, width)
        multiply([mixture.gate, mixture.up], at.normed, slots, at.arranged, at.activated, routes=routes)
        multiply([mixture.down], at.activated, slots, at.arranged, at.products, routes=routes._replace(per_row=1))
        arguments = (width, mixture.chosen, at.products, at.shares, x, add)
        self._load(self._program)("sum_experts", rows_grid(rows, width), arguments)

    def _route(self, mixture: Mixture, x: int, rows: int, norm: int, at: _Workspace) -> SlotRoutes:
        launch, count, chosen = self._load(self._program), mixture.expert_count, mixture.chosen
        grid = math.ceil(rows / ROUTER_TILE), math.ceil(count / ROUTER_TILE), 1
        launch("router_logits", grid, (rows, count, mixture.up.form.inputs, x, norm, mixture.router, at.logits))
        dividing = mixture.least_sum is not None, float_argument(mixture.least_sum or 0)
        arguments = (rows, count, chosen, at.logits, mixture.choice_bias, *dividing, at.experts, at.shares)
        launch("choose_experts", warps_grid(rows), arguments)
        slots, height = rows * chosen, tile_height(rows)
        tiles = (slots + (height - 1) * min(count, slots)) // height  # if each expert's last tile has a single slot
        launch("sort_slots", (1, 1, 1), (slots, count, height, tiles, at.experts, at.sorted_slots, at.tiles))
        return SlotRoutes(at.experts, at.sorted_slots, at.tiles, tiles, height, chosen)


def _offsets(mixture: Mixture, rows: int) -> list[int]:
    """Where each array of the workspace begins, and where the last ends."""
    slots, up = rows * mixture.chosen, mixture.up.form
    sizes = _Workspace(
        logits=4 * rows * mixture.expert_count,
        experts=4 * slots,
        shares=4 * slots,
        sorted_slots=4 * slots,
        tiles=3 * 4 * slots,
        normed=2 * rows * up.inputs,
        arranged=max(mixture.gate.scratch_bytes(slots), mixture.down.scratch_bytes(slots)),
        activated=2 * slots * up.outputs,
        products=2 * slots * up.inputs,
    )
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
