"""The last embeddings of recent pictures.

A cache hit is whole blocks, so it seldom ends where a picture does. Without these few rows, a second question about an
image would have to encode its last picture again.
"""

import numpy as np
from numpy.typing import NDArray

from ipc.pictures import Picture

MAX_CACHED_EMBEDDING_BYTES = 32 << 20


class EmbeddingCache:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._rows: dict[bytes, NDArray[np.float32]] = {}  # by digest, least recently used first
        self._bytes = 0

    def keep(self, picture: Picture, embeddings: NDArray[np.float32]) -> None:
        """Keep the rows that share their block with whatever follows the picture."""
        if count := picture.end % self._block_size:
            if picture.digest in self._rows:
                self._drop(picture.digest)
            self._rows[picture.digest] = rows = embeddings[-count:].copy()
            self._bytes += rows.nbytes
            while self._bytes > MAX_CACHED_EMBEDDING_BYTES:
                self._drop(next(iter(self._rows)))

    def find(self, picture: Picture, computed: int) -> NDArray[np.float32] | None:
        """The kept rows, if they cover all of the picture that lies past the `computed` tokens."""
        rows = self._rows.get(picture.digest)
        if rows is None or picture.end // self._block_size > computed // self._block_size:
            return None
        self._rows[picture.digest] = self._rows.pop(picture.digest)
        return rows if len(rows) >= picture.end - max(picture.start, computed) else None

    def _drop(self, digest: bytes) -> None:
        self._bytes -= self._rows.pop(digest).nbytes
