"""What a backend of the attention store implements. This module is public API: see docs/reference/store.md."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ipc.kv import KVShape

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class StoreContext:
    """What a backend is opened with."""

    url: str  # `--kvcache-storage-url`, or "". It may hold a password.
    model_identity: bytes
    role: str
    block_size: int  # in tokens
    shapes: list[KVShape]  # one for each tensor-parallel rank of the role

    @property
    def payload_shape(self) -> tuple[int, int, int, int]:
        """Of one block's bytes, with all heads: the same at every tensor-parallel size."""
        shape = self.shapes[0]
        return (shape.layers, 2, shape.total_heads, self.block_size * shape.head_bytes)


@dataclass(frozen=True)
class Block:
    """Names one full block. The key is enough; the other fields serve stores that are addressed by tokens."""

    key: bytes  # 16 bytes, bound to the weights, the layout, the salt and every token up to the block's end
    index: int  # in its sequence
    tokens: list[int]  # from the sequence's start to the block's end, or further
    salted: bool  # The tokens alone do not identify the block: it has a salt, or reaches or follows an image.


@dataclass(frozen=True)
class BlockRun:
    """Consecutive full blocks of one sequence."""

    keys: list[bytes]  # `keys[i]` is for block `first_block + i`.
    tokens: list[int]  # from the sequence's start to the end of the run's last block
    first_block: int
    salted: bool
    first_image: int | None = None  # the position of the first token that stands for an image

    def block(self, i: int) -> Block:
        index = self.first_block + i
        block_size = len(self.tokens) // (self.first_block + len(self.keys))
        reaches_image = self.first_image is not None and self.first_image < (index + 1) * block_size
        return Block(self.keys[i], index, self.tokens, self.salted or reaches_image)


class Store(Protocol):
    """A map from blocks to entries, which may forget any of them.

    An entry is a flat array that Paddock frames and verifies itself, and reuses once the call has returned.
    Calls come from several threads at once. They may block, but must end: give sockets a timeout.
    """

    def __init__(self, context: StoreContext) -> None:
        """If this raises, it is tried again later. Once it succeeds, the object reconnects by itself."""

    def get(self, block: Block, entry: Bytes) -> bool:
        """Fill `entry`. Return False if none of that size is stored. Raise if the store cannot be reached."""

    def put(self, block: Block, entry: Bytes) -> None:
        """Store `entry` in place of any earlier one. Raising drops this write and nothing else."""

    def close(self) -> None:
        """Release connections. A call that is stuck may still be running."""
