"""Made-up blocks whose bytes follow from their keys, so that any wrong byte shows."""

import hashlib

import numpy as np
import xxhash

from cache_manager.stores import entries
from cache_manager.stores.protocol import BlockRun, StoreContext
from ipc.kv import KVShape

BLOCK_SIZE = 16
ONE_RANK, TWO_RANKS, FOUR_RANKS = [(0, 3)], [(0, 2), (2, 1)], [(0, 1), (0, 1), (1, 1), (2, 1)]


def context(url, ranks=ONE_RANK, identity=b"model", role="mixed", layout="bf16"):
    shapes = [KVShape(4, 3, first_head, heads, 64, layout) for first_head, heads in ranks]
    return StoreContext(str(url), identity, role, BLOCK_SIZE, shapes)


ENTRY_BYTES = entries.size(context(""))


def make_run(blocks, sequence=1, first_block=0, salt=""):
    tokens = [1000 * sequence + position for position in range((first_block + blocks) * BLOCK_SIZE)]
    names = [f"{salt} {sequence} {first_block + i}" for i in range(blocks)]
    keys = [hashlib.blake2b(name.encode(), digest_size=16).digest() for name in names]
    return BlockRun(keys, tokens, first_block, bool(salt))


def payload_of(key):
    return np.random.default_rng(list(key)).integers(0, 256, context("").payload_shape, np.uint8)


def entry_of(key):
    entry = entries.allocate(context(""))
    entries.payload(entry, context(""))[:] = payload_of(key)
    entries.seal(entry, key)
    return entry


def write(link, run):
    """Returns how many blocks were queued."""
    given = []

    def give(i, payload):
        payload[:] = payload_of(run.keys[i])
        given.append(i)

    link.write(run, give)
    assert given == list(range(len(given)))
    return len(given)


def read(link, run):
    """Returns how many blocks were read, having checked each."""
    taken = []
    count = link.read(run, lambda i, payload: taken.append((i, payload.copy())))
    assert [i for i, _ in taken] == list(range(count))
    assert all(np.array_equal(payload, payload_of(run.keys[i])) for i, payload in taken)
    return count


def fill(link, *runs):
    """Write the runs out, and close the link."""
    for run in runs:
        assert write(link, run) == len(run.keys)
    link.close(30)


def _next_version(entry):
    """Sound in every other way, its checksum included."""
    body = entry[:-16].tobytes()
    body = body[:4] + (entries.VERSION + 1).to_bytes(4, "little") + body[8:]
    return np.frombuffer(body + xxhash.xxh3_128_digest(body), np.uint8).copy()


def _flipped(entry):
    entry = entry.copy()
    entry[entry.size // 2] ^= 1
    return entry


DAMAGE = {
    "truncated": lambda entry: entry[: entry.size // 2],
    "overlong": lambda entry: np.concatenate([entry, entry]),
    "flipped": _flipped,
    "unknown version": _next_version,
    "another block's": lambda entry: entry_of(b"some other block"),
}
