"""The stored format: an entry is a header, a block's payload, and a checksum of both. See docs/reference/store.md."""

import math
import struct

import numpy as np
import xxhash

from cache_manager.stores.protocol import Bytes, StoreContext

VERSION = 1
_MAGIC = b"PDKV"
_HEADER = struct.Struct("<4sIQ16s")  # magic, version, the payload's length, key
_CHECKSUM_BYTES = 16


def size(context: StoreContext) -> int:
    return _HEADER.size + math.prod(context.payload_shape) + _CHECKSUM_BYTES


def allocate(context: StoreContext) -> Bytes:
    return np.empty(size(context), np.uint8)


def payload(entry: Bytes, context: StoreContext) -> Bytes:
    """A view, not a copy."""
    return entry[_HEADER.size : -_CHECKSUM_BYTES].reshape(context.payload_shape)


def seal(entry: Bytes, key: bytes) -> None:
    """Write the header and the checksum around a payload that is already in place."""
    entry.data[: _HEADER.size] = _header(entry, key)
    entry.data[-_CHECKSUM_BYTES:] = _checksum(entry)


def is_intact(entry: Bytes, key: bytes) -> bool:
    header, checksum = entry[: _HEADER.size].tobytes(), entry[-_CHECKSUM_BYTES:].tobytes()
    return header == _header(entry, key) and checksum == _checksum(entry)


def _header(entry: Bytes, key: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, entry.size - _HEADER.size - _CHECKSUM_BYTES, key)


def _checksum(entry: Bytes) -> bytes:
    return xxhash.xxh3_128_digest(entry.data[:-_CHECKSUM_BYTES])
