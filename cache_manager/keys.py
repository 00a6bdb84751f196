"""Block keys. Stored blocks are named by them, so a change here is a change of the stored format."""

import struct
from collections.abc import Iterator, Sequence
from hashlib import blake2b


def digest(*parts: bytes) -> bytes:
    """128 bits over the parts, each preceded by its length."""
    return blake2b(b"".join(struct.pack("<Q", len(part)) + part for part in parts), digest_size=16).digest()


def chain(parent: bytes, tokens: Sequence[int], block_size: int) -> Iterator[bytes]:
    """The key of each full block of `tokens`, which follow the block, or the root, whose key is `parent`."""
    for start in range(0, len(tokens) - block_size + 1, block_size):
        parent = digest(parent, struct.pack(f"<{block_size}I", *tokens[start : start + block_size]))
        yield parent
