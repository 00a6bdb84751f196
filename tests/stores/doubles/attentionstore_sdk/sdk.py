import ctypes
import hashlib
import json
import os
import threading
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from attentionstore_sdk.utils.err import AttentionStoreSDKError


def _folder():
    return Path(os.environ["ATTENTIONSTORE_DOUBLE"])


def _note(name, line):
    with open(_folder() / name, "a") as file:
        print(line, file=file)


def _demand(condition, rule):
    if not condition:
        _note("misuse", rule)  # An exception alone would pass for a store that is down.
        raise TypeError(rule)


def _are_counts(values):
    return type(values) is list and all(type(value) is int and value >= 0 for value in values)


class Tokens:
    def __init__(self, token_ids, block_token_size, /):
        _demand(_are_counts(token_ids), "token ids are a list of ints")
        self._ids, self._block_size = list(token_ids), block_token_size


class AttentionStoreSDK:
    def __init__(self, namespace, pod, model_version, shard, shards, layers, block_size, k_bytes, device, dp_id, /):
        _demand(all(type(name) is str and name for name in (namespace, pod, model_version)), "names are strings")
        _demand(_are_counts([shard, shards, layers, block_size, k_bytes, device, dp_id]), "numbers are ints")
        _demand(shard < shards and layers and block_size and k_bytes, "sizes are in range")
        _note("clients", json.dumps([namespace, pod, model_version, shard, shards, layers, block_size, k_bytes]))
        # Nothing else tells blocks apart: a caller that changes the layout under one version gets wrong bytes.
        self._scope = (namespace, model_version, shard)
        self._layers, self._block_size, self._k_bytes = layers, block_size, k_bytes
        self._busy = threading.Lock()

    def match(self, tokens, start_block, timeout, /):
        with self._call(tokens, start_block, timeout) as paths:
            return next((i for i, path in enumerate(paths) if not path.exists()), len(paths))

    def read(self, layer_ids, tokens, start_block, k_pointers, v_pointers, block_ids, timeout, /):
        with self._call(tokens, start_block, timeout) as paths:
            blocks = self._addresses(layer_ids, k_pointers, v_pointers, block_ids, paths)
            for path, addresses in blocks:
                _demand(path.exists(), "only matched blocks are read")
                with open(path, "rb") as file:
                    for address in addresses:
                        file.readinto((ctypes.c_char * self._k_bytes).from_address(address))
            return len(blocks)

    def write(self, layer_ids, tokens, start_block, k_pointers, v_pointers, block_ids, timeout, /):
        with self._call(tokens, start_block, timeout) as paths:
            blocks = self._addresses(layer_ids, k_pointers, v_pointers, block_ids, paths)
            for path, addresses in blocks:
                scratch = path.with_suffix(f".{threading.get_native_id()}")
                scratch.write_bytes(b"".join(ctypes.string_at(address, self._k_bytes) for address in addresses))
                scratch.replace(path)
            return len(blocks)

    @contextmanager
    def _call(self, tokens, start_block, timeout):
        """Gives the file of each full block from `start_block` on."""
        _demand(
            type(tokens) is Tokens and tokens._block_size == self._block_size, "tokens have the client's block size"
        )
        blocks = len(tokens._ids) // self._block_size
        _demand(_are_counts([start_block]) and start_block < blocks, "the start block is a full block")
        _demand(timeout > 0, "each call has a timeout")
        with suppress(FileNotFoundError):
            raise AttentionStoreSDKError((_folder() / "error").read_text())
        _demand(self._busy.acquire(blocking=False), "a client takes one call at a time")
        try:
            names = [(self._scope, tokens._ids[: (i + 1) * self._block_size]) for i in range(start_block, blocks)]
            yield [_folder() / f"{hashlib.sha256(repr(name).encode()).hexdigest()}.shard" for name in names]
        finally:
            self._busy.release()

    def _addresses(self, layer_ids, k_pointers, v_pointers, block_ids, paths):
        _demand(layer_ids == list(range(self._layers)), "every layer is named")
        _demand(_are_counts(k_pointers) and _are_counts(v_pointers), "pointers are lists of ints")
        _demand(len(k_pointers) == len(v_pointers) == self._layers, "each layer has a K and a V pointer")
        _demand(_are_counts(block_ids) and 0 < len(block_ids) <= len(paths), "the tokens cover each block id")
        blocks = [[base + block * self._k_bytes for base in k_pointers + v_pointers] for block in block_ids]
        starts = sorted(address for addresses in blocks for address in addresses)
        _demand(all(b - a >= self._k_bytes for a, b in pairwise(starts)), "buffers do not overlap")
        return list(zip(paths, blocks, strict=False))
