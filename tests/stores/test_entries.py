"""Version 1 of the stored format. If the golden block fails, the format changed: it needs a new version."""

from pathlib import Path

import numpy as np
import xxhash

from cache_manager.stores import entries
from cache_manager.stores.protocol import StoreContext
from ipc.kv import KVShape

GOLDEN = (Path(__file__).parent / "golden-v1.block").read_bytes()
CONTEXT = StoreContext("", b"model", "mixed", 4, [KVShape(2, 3, 0, 3, 2, "bf16")])
KEY = bytes(range(0xA0, 0xB0))
PAYLOAD = np.arange(96, dtype=np.uint8).reshape(2, 2, 3, 8)


def test_the_golden_block_is_as_documented():
    body = b"PDKV" + (1).to_bytes(4, "little") + (96).to_bytes(8, "little") + KEY + bytes(range(96))
    assert body + xxhash.xxh3_128_digest(body) == GOLDEN


def test_the_golden_block_is_what_is_written_and_read():
    entry = entries.allocate(CONTEXT)
    entries.payload(entry, CONTEXT)[:] = PAYLOAD
    entries.seal(entry, KEY)
    assert entry.tobytes() == GOLDEN
    assert entries.is_intact(entry, KEY)
    assert not entries.is_intact(entry, bytes(16))


def test_every_flipped_bit_is_caught():
    for bit in range(8 * len(GOLDEN)):
        entry = np.frombuffer(GOLDEN, np.uint8).copy()
        entry[bit // 8] ^= 1 << bit % 8
        assert not entries.is_intact(entry, KEY)
