"""The launches of the CUDA kernels, on raw addresses. This needs neither Paddle nor the driver."""

import math
from functools import cache, cached_property
from typing import NamedTuple

from worker.models.plan import Matrices, Plan
from worker.ops.cuda.grouped import Form, GroupedKernels, grouped_program
from worker.ops.cuda.mixture import MixtureKernels, experts_program
from worker.ops.cuda.programs import BUSY_WARPS, Launch, Load, Program, elements_grid, float_constant, warps_grid
from worker.ops.cuda.sampling import SamplingKernels, sampling_program
from worker.ops.interface import Geometry

BUNDLE = 16  # as in attention.cu
MOST_PARTS = 64
FEW_ROWS = 8  # the most that the kernels of few_rows.cu take
TILE = 8  # as in few_rows.cu
_NO_WINDOW = 2**31 - 1


class Paging(NamedTuple):
    """The addresses of a `Rows`' three arrays on the card, and their sizes."""

    positions: int
    starts: int
    block_tables: int
    rows: int
    sequences: int
    table_width: int


class Matrix(NamedTuple):
    """The addresses of `[outputs, inputs]` bfloat16 weights, and of a float32 bias or 0."""

    weights: int
    bias: int


class Product(NamedTuple):
    """The sizes of a matmul."""

    rows: int
    inputs: int
    outputs: int

    @property
    def is_few(self) -> bool:
        """Whether the kernels of few_rows.cu take it. They load 16 aligned bytes at a time."""
        return self.rows <= FEW_ROWS and self.inputs % 8 == 0


def layer_program(geometry: Geometry) -> Program:
    """What every model needs. Its sizes are constants, so that a head stays in registers."""
    return Program.of(
        geometry,
        ("rows.cu", "few_rows.cu", "attention.cu"),
        QUERY_HEADS=geometry.query_heads,
        KV_HEADS=geometry.kv_heads,
        HEAD_DIM=geometry.head_dim,
        BLOCK_SIZE=geometry.block_size,
        NORM_EPSILON=float_constant(geometry.norm_epsilon),
        FEW_ROWS=FEW_ROWS,
    )


def needed_programs(geometry: Geometry, plan: Plan) -> list[Program]:
    """All that a worker with these tensors will launch."""
    matrices = [entry for entry in plan.values() if isinstance(entry, Matrices)]
    forms = [Form(*each.shape, each.quantized) for each in matrices if each.quantized or len(each.stack) > 1]
    grouped = dict.fromkeys(grouped_program(geometry, form) for form in forms)
    routing = [experts_program(geometry)] if any(len(each.stack) > 1 for each in matrices) else []
    return [layer_program(geometry), sampling_program(geometry), *grouped, *routing]


def parts_floats(geometry: Geometry, rows: int, sequences: int) -> int:
    """The size of the scratch array that `attend` takes."""
    return rows * geometry.query_heads * _parts(geometry, rows, sequences) * (geometry.head_dim + 2)


def most_parts_floats(geometry: Geometry, rows: int) -> int:
    """The largest `parts_floats` of any step of up to this many rows."""
    return max(rows * geometry.query_heads, BUNDLE * BUSY_WARPS) * (geometry.head_dim + 2)


class Kernels:
    """Each method only enqueues. Activations are bfloat16. The residual stream and the norms are float32."""

    def __init__(self, geometry: Geometry, load: Load) -> None:
        """A program is loaded at its first launch."""
        load = cache(load)
        self._geometry, self._load = geometry, load
        self.sampling = SamplingKernels(geometry, load)
        self.grouped = GroupedKernels(geometry, load)
        self.mixture = MixtureKernels(geometry, load, self.grouped, self.rms_norm)

    @cached_property
    def _launch(self) -> Launch:
        return self._load(layer_program(self._geometry))

    def rms_norm(self, x: int, weight: int, out: int, rows: int, width: int) -> None:
        self._launch("rms_norm", (rows, 1, 1), (x, weight, out, width))

    def add_normed(self, x: int, weight: int, target: int, rows: int, width: int) -> None:
        self._launch("add_normed", (rows, 1, 1), (x, weight, target, width))

    def gate(self, gates: int, up: int, out: int, elements: int) -> None:
        """`activation(gates) * up`."""
        self._launch("gate", elements_grid(elements), (gates, up, out, elements))

    def add_residual(self, product: int, target: int, elements: int) -> None:
        self._launch("add_residual", elements_grid(elements), (product, target, elements))

    def project_few(self, sizes: Product, x: int, norm: int, matrix: Matrix, out: int) -> None:
        """As `Ops.project`, and likewise the next two."""
        self._launch("project_few", _tiles_grid(sizes), (*sizes, x, norm, *matrix, out))

    def project_few_gated(self, sizes: Product, x: int, norm: int, gate: Matrix, up: Matrix, out: int) -> None:
        self._launch("project_few_gated", _tiles_grid(sizes), (*sizes, x, norm, *gate, *up, out))

    def project_few_into(self, sizes: Product, x: int, matrix: Matrix, target: int, add: bool) -> None:
        self._launch("project_few_into", _tiles_grid(sizes), (*sizes, x, *matrix, target, add))

    def store_kv(
        self, paging: Paging, keys: int, values: int, qkv: int, head_norms: int, rotation: int, queries: int
    ) -> None:
        """As `Ops.store_kv`. `head_norms` may be 0."""
        heads = self._geometry.query_heads + 2 * self._geometry.kv_heads
        arguments = (*paging, keys, values, qkv, head_norms, rotation, queries)
        self._launch("store_kv", warps_grid(paging.rows * heads), arguments)

    def attend(
        self, paging: Paging, keys: int, values: int, queries: int, scratch: int, out: int, slides: bool = False
    ) -> None:
        geometry, sizes = self._geometry, (paging.rows, paging.sequences)
        parts, elements = _parts(geometry, *sizes), paging.rows * geometry.query_heads * geometry.head_dim
        grid = warps_grid(_bundles(geometry, *sizes), geometry.kv_heads, parts)
        window = min(geometry.window, _NO_WINDOW) if slides else _NO_WINDOW
        self._launch("attend_parts", grid, (*paging, keys, values, queries, scratch, out, window))
        if parts > 1:
            self._launch("merge_parts", warps_grid(math.ceil(elements / 32)), (scratch, parts, out, elements))


def _tiles_grid(sizes: Product) -> tuple[int, int, int]:
    return math.ceil(sizes.outputs / TILE), 1, 1


def _bundles(geometry: Geometry, rows: int, sequences: int) -> int:
    return rows * (geometry.query_heads // geometry.kv_heads) // BUNDLE + sequences


def _parts(geometry: Geometry, rows: int, sequences: int) -> int:
    return min(max(BUSY_WARPS // (_bundles(geometry, rows, sequences) * geometry.kv_heads), 1), MOST_PARTS)
