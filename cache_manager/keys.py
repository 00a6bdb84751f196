"""Block keys. Stored blocks are named by them, so a change here is a change of the stored format."""

import struct
from collections.abc import Iterator, Sequence
from hashlib import blake2b

from ipc.pictures import Picture


def digest(*parts: bytes) -> bytes:
    """128 bits over the parts, each preceded by its length."""
    return blake2b(b"".join(struct.pack("<Q", len(part)) + part for part in parts), digest_size=16).digest()


def chain(
    parent: bytes, tokens: Sequence[int], block_size: int, pictures: Sequence[Picture] = (), first_block: int = 0
) -> Iterator[bytes]:
    """The key of each full block from `first_block` on. `parent` is the key of the block before that, or the root."""
    for start in range(first_block * block_size, len(tokens) - block_size + 1, block_size):
        end = start + block_size
        overlapped = [picture.digest for picture in pictures if picture.start < end and start < picture.end]
        parent = digest(parent, struct.pack(f"<{block_size}I", *tokens[start:end]), *overlapped)
        yield parent


def tail_key(parent: bytes, tokens: Sequence[int], pictures: Sequence[Picture]) -> bytes:
    """Of a partly filled block, which only a request that gave way looks for. It is never stored."""
    return digest(b"tail", parent, struct.pack(f"<{len(tokens)}I", *tokens), *(each.digest for each in pictures))
