"""The runner protocol, which is public: `--runner module:Class` names a class that follows it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from cache_manager.pools.interface import PoolArray
from ipc.kv import KVShape

__all__ = ["Batch", "Encoder", "Group", "KVShape", "Runner", "RunnerContext"]


class Group(Protocol):
    """The ranks of one replica. Every rank must make the same calls in the same order."""

    rank: int
    size: int

    def all_reduce(self, values: NDArray[np.float32]) -> None:
        """Replace a contiguous array with its sum over the ranks, added in rank order."""

    def gather(self, values: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """Give rank 0 every rank's contiguous array, in rank order, and the others []. Shapes must be equal."""


@dataclass(frozen=True)
class RunnerContext:
    model_path: Path
    config: dict[str, Any]  # config.json, as it was when the cluster started
    device: str  # such as "cpu:0"
    threads: int  # the process is already pinned to this many cores
    group: Group
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    progress: Callable[[], None]
    """Call this at every layer. A step that goes `--hang-timeout` seconds without a call is a hang."""
    shared_weights: Callable[[int, Callable[[NDArray[np.uint8]], None]], NDArray[np.uint8]]
    """`shared_weights(size, fill)` gives this rank's weights as read-only, page-aligned bytes. `fill` writes them,
    once per host: other replicas and restarted workers map the same memory. Call it at most once."""
    use_cudagraph: bool = False  # whether to replay decode steps from captured graphs


@dataclass(frozen=True)
class Batch:
    """One step. Sequence `i` owns rows `starts[i]:starts[i + 1]`, whose positions are consecutive.

    Position `p` of sequence `i` has its KV in block `block_tables[i, p // block_size]`, at slot `p % block_size`.
    Slots past a sequence's last position may hold anything, NaN included.
    """

    tokens: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    starts: NDArray[np.int32]  # [sequences + 1]
    block_tables: NDArray[np.int32]  # [sequences, longest table], padded with block 0, which is never leased
    logit_rows: NDArray[np.int32]  # the rows whose logits are wanted, ascending; may be empty
    embedded_rows: NDArray[np.int32] | None = None  # the rows that stand for pictures, ascending; None if none does
    embeddings: NDArray[np.float32] | None = None  # [len(embedded_rows), hidden], in place of those tokens' own
    grid_positions: NDArray[np.int32] | None = None
    """[3, rows]: each row's rotary position in time, down and across. None means `positions`, on all three axes."""


class Runner(Protocol):
    """Computes one rank's share of a model. It allocates no KV memory."""

    kv_shape: KVShape
    working_bytes: int  # the most memory that a step needs, beside the weights and the pool
    description: str  # a few words for the start-up log

    def __init__(self, context: RunnerContext) -> None:
        """Load the weights."""

    def attach(self, pool: PoolArray) -> None:
        """Take the pool, laid out as `KVShape` says. It may hold live blocks: write only to block 0 here.

        On a card it is no numpy array, but an object of the same shape and type for any `from_dlpack`.
        """

    def forward(self, batch: Batch) -> NDArray[np.float32]:
        """Write the rows' KV and return logits, `[len(logit_rows), vocab_size]`.

        Only rank 0's result is read. The caller may change it, and is done with it before the next call.
        On a card, every rank returns only once the KV is written.
        """


@runtime_checkable
class Encoder(Protocol):
    """What a runner adds if its model sees images. Its `working_bytes` must cover one call of `encode`."""

    picture_bytes: int  # the most that one picture takes, as pixels or as embeddings

    def encode(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Turn `[height, width, RGB]`, which is read-only, into `[tokens, hidden]`, which the caller keeps.

        Only rank 0 is asked, between steps, so it must not use the group.
        """
