"""The C extension. kernels.h says what the arguments mean. An absent tensor's address is 0."""

from collections.abc import Callable
from typing import TypeAlias

Address: TypeAlias = int
# query heads, KV heads, head_dim, block size, sequences, table width, positions, starts, block tables
Paging: TypeAlias = tuple[int, int, int, int, int, int, Address, Address, Address]
# bits, group, columns, order
Quantization: TypeAlias = tuple[int, int, int, Address]
# inputs, outputs, norm, epsilon, weight, bias, the gate's weight and bias, their quantization, gelu
Weights: TypeAlias = tuple[int, int, Address, float, Address, Address, Address, Address, Quantization, int]
# experts, chosen, router, choice bias, least sum
Routing: TypeAlias = tuple[int, int, Address, Address, float]

def mixture_bytes(rows: int, width: int, inner_width: int, experts: int, chosen: int, /) -> int:
    """The size of the workspace that `mix_experts` takes."""

def runnable_versions() -> list[str]:
    """The versions that this CPU can run, fastest first."""

class Kernels:
    """One version and its threads, for one caller at a time.

    A kernel's method only queues its work. The caller keeps the arguments' memory and the callbacks alive.
    """

    def __new__(cls, version: str, threads: int, /) -> Kernels: ...
    def linear(self, rows: int, x: Address, weights: Weights, add: bool, out: Address, /) -> None: ...
    def tower_linear(self, rows: int, x: Address, weights: Weights, add: bool, out: Address, /) -> None: ...
    def mix_experts(
        self,
        rows: int,
        x: Address,
        routing: Routing,
        inner: Weights,
        inner_bytes: int,
        outer: Weights,
        outer_bytes: int,
        workspace: Address,
        add: bool,
        out: Address,
        /,
    ) -> None: ...
    def add_normed(self, rows: int, width: int, x: Address, norm: Address, epsilon: float, to: Address, /) -> None: ...
    def layer_norm(
        self, rows: int, width: int, x: Address, weight: Address, bias: Address, epsilon: float, out: Address, /
    ) -> None: ...
    def store_kv(
        self,
        paging: Paging,
        keys: Address,
        values: Address,
        qkv: Address,
        rotation: Address,
        head_norms: Address,
        epsilon: float,
        queries: Address,
        /,
    ) -> None: ...
    def attend(
        self, paging: Paging, window: int, keys: Address, values: Address, queries: Address, out: Address, /
    ) -> None: ...
    def embed(
        self,
        rows: int,
        inputs: int,
        outputs: int,
        ids: Address,
        table: Address,
        quantization: Quantization,
        scale: float,
        out: Address,
        /,
    ) -> None: ...
    def sample(
        self,
        rows: int,
        vocabulary: int,
        logits: Address,
        draws: Address,
        edits: Address,
        edit_count: int,
        masks: Address,
        mask_bytes: int,
        ids: Address,
        logprobs: Address,
        top_ids: Address,
        top_logprobs: Address,
        top_width: int,
        /,
    ) -> None: ...
    def call(self, callback: Callable[[], object], /) -> None: ...
    def take(self) -> bytes:
        """Empty the queue, and return its calls."""

    def run(self, calls: bytes, /) -> None:
        """Make the calls that `take` gave, in order. An exception from a callback drops the rest."""
