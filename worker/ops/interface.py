"""What the models ask of an op set. Importing this needs no Paddle.

Activations are contiguous float32 tensors, one row per token. On a card, the results of `project`, `project_gated`,
`store_kv` and `attend` may be bfloat16 instead.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from worker.draws import Drawn, Draws
from worker.ops.quantized import Quantized

if TYPE_CHECKING:
    from paddle import Tensor

T = TypeVar("T")
Upload = Callable[[NDArray[Any]], "Tensor"]
Gelu = Literal["erf", "tanh"]  # the exact function, or its usual approximation


@dataclass(frozen=True)
class Geometry:
    """The constants of one rank that its weights' shapes do not give."""

    query_heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    norm_epsilon: float
    window: int = 0  # the positions that a row sees in a sliding layer, its own included; 0 if no layer slides
    activation: Literal["silu", "gelu_tanh"] = "silu"  # of an MLP's gate


@dataclass(frozen=True)
class Linear:
    outputs: int
    inputs: int
    weight: Tensor  # in the op set's own format, or if it is quantized, bytes as quantized.py has them
    bias: Tensor | None
    quantized: Quantized | None = None
    order: Tensor | None = None  # int32, if `quantized` has one


@dataclass(frozen=True)
class Mlp:
    gate: Linear  # It is quantized and ordered as `up` is.
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Experts:
    """A row's weight for each expert is the softmax of the router's logits. It takes the `chosen` experts whose weights
    plus `choice_bias` are highest, and of equal ones the first."""

    count: int
    chosen: int
    router: Tensor  # float32 `[count * inputs]`
    choice_bias: Tensor | None
    least_sum: float | None  # If set, the chosen weights are divided by their sum, or by this if it is larger.
    mlps: Mlp  # Each `weight` and `order` holds all the experts', one after another. They have no bias.


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True)
class LayerCache:
    """One layer of the pool: `[blocks, kv_heads, block_size * head_dim]` bfloat16. See layout.py."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Rows:
    """Sequence `i` owns rows `starts[i]:starts[i + 1]`, perhaps none, whose positions ascend. Arrays are contiguous."""

    positions: NDArray[np.int32]
    starts: NDArray[np.int32]
    block_tables: NDArray[np.int32]

    def check(self, block_size: int, blocks: int) -> None:
        """Ops trust these indices, and a wrong one would write over another request's KV."""
        positions, starts, tables = self.positions, self.starts, self.block_tables
        edges = starts.tolist()  # Most steps have few rows, for which lists are several times as fast as arrays.
        if len(edges) != len(tables) + 1 or edges[0] or edges[-1] != len(positions) or edges != sorted(edges):
            raise ValueError("a batch's starts must divide its rows among its block tables")
        places = positions.tolist()
        if not {row for row in range(1, len(places)) if places[row] != places[row - 1] + 1} <= set(edges):
            raise ValueError("a sequence's positions must be consecutive")
        if min(places) < 0 or max(places) >= tables.shape[1] * block_size:
            raise ValueError("a position lies outside its block table")
        if tables.min() < 0 or tables.max() >= blocks:
            raise ValueError("a block lies outside the pool")

    def select(self, rows: NDArray[np.int32]) -> Rows:
        return Rows(self.positions[rows], np.searchsorted(rows, self.starts).astype(np.int32), self.block_tables)


class Ops(Protocol):
    """Ops take effect in order, but perhaps only in `wait`. An op may reuse its result's memory on its next call."""

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        """The size of a matrix in this op set's format. Its rows can be written apart, in multiples of 32."""

    def write_matrix(self, values: NDArray[Any], memory: NDArray[np.uint8]) -> None:
        """Put `[outputs, inputs]` floats, or bfloat16 as bfloat16.py has it, in that format."""

    def map_matrix(self, outputs: int, inputs: int, memory: NDArray[np.uint8]) -> Tensor:
        """What `write_matrix` wrote, on the device. On the CPU this copies nothing."""

    def map_bytes(self, memory: NDArray[np.uint8]) -> Tensor:
        """Likewise for a quantized matrix."""

    def mixture_bytes(self, rows: int, experts: Experts) -> int:
        """The most memory that `mix_experts` needs beside its arguments and result."""

    def scratch_bytes(self, rows: int, widest: int, context: int) -> int:
        """The most memory that an op needs beside its arguments and result, which are at most `widest` wide."""

    def page(self, rows: Rows, upload: Upload) -> Any:
        """The `paging` that every layer's `store_kv` and `attend` take. It is the only op that may upload."""

    def embed(self, table: Linear, ids: Tensor, scale: float = 1.0) -> Tensor:
        """The table's rows times `scale`, for int32 ids. An id outside the table gives zeros."""

    def project(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        """`linear(rms_norm(x))`."""

    def project_gated(self, x: Tensor, norm: Tensor, gate: Linear, up: Linear) -> Tensor:
        """`activation(gate(rms_norm(x))) * up(rms_norm(x))`."""

    def project_into(self, x: Tensor, linear: Linear, target: Tensor | None, add: bool) -> Tensor:
        """`linear(x)` in float32, plus `target` if `add`. The result may take the target's memory."""

    def mix_experts(self, x: Tensor, norm: Tensor, experts: Experts, add: bool) -> Tensor:
        """The weighted sum of what each row's experts make of `rms_norm(x)`, in the experts' order, plus `x` if `add`.

        The result may take the memory of `x`.
        """

    def add_normed(self, x: Tensor, norm: Tensor, target: Tensor) -> Tensor:
        """`target + rms_norm(x)`. The result may take the target's memory."""

    def store_kv(
        self, qkv: Tensor, head_norms: Tensor | None, rotation: Tensor, paging: Any, cache: LayerCache
    ) -> Tensor:
        """Normalise and rotate the query and key heads, write the keys and values, and return the queries.

        `head_norms` is the queries' weights, then the keys'. A row of `rotation` is its cosines, then its sines.
        """

    def attend(self, queries: Tensor, paging: Any, cache: LayerCache, slides: bool = False) -> Tensor:
        """Causal attention, within the window if it `slides`. `store_kv` has just written each sequence's last row."""

    def encoder_scratch_bytes(self, rows: int, widest: int, heads: int, head_dim: int) -> int:
        """As `scratch_bytes`, for a vision tower. The next three ops are for those."""

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        """`x` may be this op's last result."""

    def dense(self, x: Tensor, linear: Linear, gelu: Gelu | None = None, onto: Tensor | None = None) -> Tensor:
        """`gelu(linear(x))`, plus `onto`, whose memory the result may take. `x` may be this op's last result.

        It is for hundreds of rows, and need not round as the decoder's ops do.
        """

    def attend_all(self, qkv: Tensor, heads: int, rotation: Tensor | None, progress: Callable[[], None]) -> Tensor:
        """Attention of every row to every row, with no cache. Heads have any even width. `rotation` is as above.

        Its time grows with the square of the rows, so it reports progress as it goes.
        """

    def then(self, callback: Callable[[], None]) -> None:
        """Call this after the ops so far, and before the next. It may read and change their results."""

    def wait(self) -> None:
        """After this, Paddle's own ops can read the results so far. It does not wait for a card."""


@runtime_checkable
class Samples(Protocol):
    """What an op set adds if it has a sampler of its own for logits in the host's memory."""

    def sample(self, logits: NDArray[np.float32], draws: Draws) -> Drawn: ...


@runtime_checkable
class Repeatable(Protocol):
    """What an op set adds if it can run ops again without being asked for each."""

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Do `work`, which waits once, at its end. Return its result, and a function that repeats its ops on the same
        tensors, whatever they then hold."""
