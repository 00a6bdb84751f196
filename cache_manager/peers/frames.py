"""What cache managers of different hosts say to each other.

A fetch is a series of requests, each for one piece. The answer is two frames: the request's number, then the piece,
or nothing if the server does not have it. A piece is laid out like a pool that holds every head.
"""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ipc.kv import KVShape

PIECE_BYTES = 2 << 20  # unless one layer of one block is larger
WINDOW = 8  # requests that a connection may have unanswered
NUMBER = struct.Struct("<Q")
_MAX_BLOCKS = 1024
_HEADER = struct.Struct("<8sQHHH")  # server, number, first layer, layers, how many blocks; then those, and the replica


class Request(NamedTuple):
    server: bytes  # Random for each process, so that its successor on a fixed port never answers in its place.
    number: int
    layers: range
    blocks: list[int]
    replica: str

    def encode(self) -> bytes:
        header = _HEADER.pack(self.server, self.number, self.layers.start, len(self.layers), len(self.blocks))
        return header + struct.pack(f"<{len(self.blocks)}I", *self.blocks) + self.replica.encode()


class Pieces:
    """How blocks of one shape are cut up."""

    def __init__(self, shape: KVShape, block_size: int) -> None:
        self._layers, _, _, self._heads, self._tile_bytes = shape.whole().pool_shape(1, block_size)
        self._layer_bytes = 2 * self._heads * self._tile_bytes
        self.max_bytes = max(PIECE_BYTES, self._layer_bytes)

    def shape(self, layers: range, blocks: int) -> tuple[int, ...]:
        return (len(layers), 2, blocks, self._heads, self._tile_bytes)

    def cut(self, blocks: int) -> Iterator[tuple[range, slice]]:
        """Each piece's layers and blocks: several small blocks, or an even share of a large one."""
        fitting = self.max_bytes // self._layer_bytes
        step = min(max(fitting // self._layers, 1), _MAX_BLOCKS)
        parts = math.ceil(self._layers / fitting)
        for first in range(0, blocks, step):
            for i in range(parts):
                yield range(self._layers * i // parts, self._layers * (i + 1) // parts), slice(first, first + step)

    def decode(self, frame: bytes) -> Request:
        """Raise ValueError unless this asks for a piece."""
        if len(frame) < _HEADER.size:
            raise ValueError("a request is cut short")
        server, number, first, count, blocks = _HEADER.unpack_from(frame)
        layers, name = range(first, first + count), frame[_HEADER.size + 4 * blocks :]
        if not (0 < len(name) < 256 and layers and layers.stop <= self._layers and 0 < blocks <= _MAX_BLOCKS):
            raise ValueError("a request is malformed")
        if math.prod(self.shape(layers, blocks)) > self.max_bytes:
            raise ValueError("a request is for too much")
        return Request(
            server, number, layers, list(struct.unpack_from(f"<{blocks}I", frame, _HEADER.size)), name.decode()
        )
