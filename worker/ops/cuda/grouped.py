"""The launches of grouped.cu, on raw addresses: the matmul for quantized matrices and for experts.

A slot is one row's visit to one expert, and a tile is the slots of one expert that a thread block takes together. A
dense matrix is a single expert, whose slots are the rows.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from worker.ops.cuda.programs import (
    BUSY_WARPS,
    WARPS,
    Launch,
    Load,
    Program,
    float_argument,
    rows_grid,
    warps_grid,
)
from worker.ops.interface import Geometry
from worker.ops.layout import PANEL
from worker.ops.quantized import Quantized

SHORT, TALL = 8, 32  # the slots in a tile
STEP = 32  # as in formats.cu
UNSPLIT_WARPS = 4 * BUSY_WARPS  # A launch with fewer panels than this in all its tiles gives each a whole thread block.


class Result(IntEnum):
    """What a product is stored as. ADDED is float32, added to what is there."""

    BFLOAT16 = 0
    FLOAT32 = 1
    ADDED = 2


class Form(NamedTuple):
    """Of one matrix. Unless it is quantized, it is `[outputs, inputs]` bfloat16."""

    outputs: int
    inputs: int
    quantized: Quantized | None

    @property
    def columns(self) -> int:
        return self.quantized.columns if self.quantized else self.inputs + -self.inputs % STEP

    @property
    def size(self) -> int:
        return self.quantized.matrix_bytes(self.outputs) if self.quantized else 2 * self.outputs * self.inputs


class MatrixAddresses(NamedTuple):
    """The addresses of a `Linear`'s tensors, or 0 for those that it lacks."""

    form: Form
    matrix: int
    bias: int = 0
    order: int = 0

    def scratch_bytes(self, slots: int) -> int:
        """For the slots' inputs, unless they are the matrix's columns as they lie."""
        return 2 * slots * self.form.columns if self.order or self.form.columns != self.form.inputs else 0


class SlotRoutes(NamedTuple):
    """Where experts.cu has put the slots. Slot `s` reads the row `s // per_row`, and writes the row `s`."""

    experts: int  # each slot's
    sorted_slots: int
    tiles: int
    tile_count: int
    height: int
    per_row: int


def tile_height(rows: int) -> int:
    """A row visits an expert at most once, so up to TALL rows read each expert's weights once."""
    return SHORT if rows <= SHORT else TALL


def grouped_program(geometry: Geometry, form: Form) -> Program:
    bits, group = (form.quantized.bits, form.quantized.group) if form.quantized else (16, STEP)
    ragged = form.quantized is None and form.columns != form.inputs
    files = ("formats.cu", "grouped.cu")
    return Program.of(geometry, files, BITS=bits, GROUP_COLUMNS=group, RAGGED=int(ragged), SHORT=SHORT, TALL=TALL)


class GroupedKernels:
    def __init__(self, geometry: Geometry, load: Load) -> None:
        self._geometry, self._load = geometry, load
        self._launches: dict[Form, Launch] = {}

    def multiply(
        self,
        matrices: Sequence[MatrixAddresses],
        x: int,
        slots: int,
        scratch: int,
        out: int,
        result: Result = Result.BFLOAT16,
        routes: SlotRoutes | None = None,
    ) -> None:
        """The product of bfloat16 rows with one matrix, or `activation(gate(x)) * up(x)` with two."""
        first, last, form = matrices[0], matrices[-1], matrices[0].form
        launch, height = self._launch(form), routes.height if routes else tile_height(slots)
        routes = routes or SlotRoutes(0, 0, 0, math.ceil(slots / height), height, 1)
        if first.scratch_bytes(slots):
            arguments = (form.inputs, form.columns, x, routes.per_row, routes.experts, first.order, scratch)
            launch("arrange", rows_grid(slots, form.columns), arguments)
            x, routes = scratch, routes._replace(per_row=1)
        panels = math.ceil(form.outputs / PANEL)
        split = WARPS if routes.tile_count * panels < UNSPLIT_WARPS else 1
        blocks = math.ceil(panels * split / WARPS)
        name = f"multiply_{'short' if height == SHORT else 'tall'}{'_gated' if len(matrices) > 1 else ''}"
        shape = (form.outputs, form.inputs, form.columns, form.size)
        rows = (x, slots, routes.per_row, routes.sorted_slots, routes.tiles)
        weights = (first.matrix, first.bias, last.matrix, last.bias)
        launch(name, (routes.tile_count * blocks, 1, 1), (*shape, split, *rows, *weights, out, result))

    def widen(self, weights: MatrixAddresses, outputs: range, out: int) -> None:
        """Some rows of a quantized matrix, as bfloat16 `[outputs, inputs]`."""
        form = weights.form
        assert form.quantized and outputs.start % PANEL == 0
        warps = math.ceil(len(outputs) / PANEL) * form.quantized.groups
        arguments = (outputs.start, outputs.stop, form.inputs, form.columns, weights.matrix, weights.order, out)
        self._launch(form)("widen_band", warps_grid(warps), arguments)

    def embed(self, table: MatrixAddresses, ids: int, rows: int, scale: float, out: int) -> None:
        """As `Ops.embed`, from a quantized table with no order."""
        form = table.form
        arguments = (form.outputs, form.inputs, form.columns, table.matrix, ids, float_argument(scale), out)
        self._launch(form)("embed", (rows, 1, 1), arguments)

    def _launch(self, form: Form) -> Launch:
        if form not in self._launches:
            self._launches[form] = self._load(grouped_program(self._geometry, form))
        return self._launches[form]
