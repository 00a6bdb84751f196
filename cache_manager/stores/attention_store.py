"""The `attention_store` backend: an adapter for the AttentionStore SDK.

The SDK is addressed by token ids, and keeps each rank's share of a block apart, as bare K and V. So an entry loses
its frame on the way in and gets a new one on the way out: only the SDK vouches for the bytes in between.
"""

import os
import threading
from collections.abc import Callable

import numpy as np
import xxhash
from attentionstore_sdk.sdk import AttentionStoreSDK, Tokens

from cache_manager.stores import entries
from cache_manager.stores.protocol import Block, Bytes, StoreContext

_TIMEOUT_S = 5.0


class AttentionStore:
    def __init__(self, context: StoreContext) -> None:
        self._context = context
        self._shards = [_Shard(context, rank) for rank in range(len(context.shapes))]
        self._lock = threading.Lock()  # A shard stages one block at a time.

    @staticmethod
    def check_url(url: str) -> None:
        if url:
            raise ValueError("it takes no URL, only AS_NAMESPACE, AS_POD_NAME and AS_MODEL_VERSION")

    def get(self, block: Block, entry: Bytes) -> bool:
        if block.salted:
            return False
        tokens, payload = self._tokens(block), entries.payload(entry, self._context)
        with self._lock:
            if not all(shard.read(tokens, block.index, payload) for shard in self._shards):
                return False
        entries.seal(entry, block.key)
        return True

    def put(self, block: Block, entry: Bytes) -> None:
        if block.salted:
            return
        tokens, payload = self._tokens(block), entries.payload(entry, self._context)
        with self._lock:
            for shard in self._shards:
                shard.write(tokens, block.index, payload)

    def close(self) -> None:
        """The SDK has no known call for this."""

    def _tokens(self, block: Block) -> Tokens:
        block_size = self._context.block_size
        return Tokens(block.tokens[: (block.index + 1) * block_size], block_size)


class _Shard:
    """One rank's client, and a pool of one block for it to address."""

    def __init__(self, context: StoreContext, rank: int) -> None:
        shape = context.shapes[rank]
        self._heads = slice(shape.first_head, shape.first_head + shape.heads)
        self._pool = np.zeros(shape.pool_shape(1, context.block_size), np.uint8)
        self._client = AttentionStoreSDK(
            os.environ.get("AS_NAMESPACE", "default_ns"),
            os.environ.get("AS_POD_NAME", "default_pod"),
            _model_version(context),
            rank,
            len(context.shapes),
            shape.layers,
            context.block_size,
            self._pool[0, 0].nbytes,
            rank,  # the device id
            0,  # The data-parallel id: one cache manager speaks for all replicas.
        )

    def read(self, tokens: Tokens, index: int, payload: Bytes) -> bool:
        if self._client.match(tokens, index, _TIMEOUT_S) < 1 or self._transfer(self._client.read, tokens, index) < 1:
            return False
        payload[:, :, self._heads] = self._pool[:, :, 0]
        return True

    def write(self, tokens: Tokens, index: int, payload: Bytes) -> None:
        self._pool[:, :, 0] = payload[:, :, self._heads]
        self._transfer(self._client.write, tokens, index)

    def _transfer(self, call: Callable[..., int], tokens: Tokens, index: int) -> int:
        k_pointers = [k.ctypes.data for k in self._pool[:, 0]]
        v_pointers = [v.ctypes.data for v in self._pool[:, 1]]
        return call(list(range(len(self._pool))), tokens, index, k_pointers, v_pointers, [0], _TIMEOUT_S)


def _model_version(context: StoreContext) -> str:
    """It stands in for our keys, so AS_MODEL_VERSION can add to the model's identity but never replace it."""
    split = [(shape.layout, shape.first_head, shape.heads) for shape in context.shapes]
    layout = xxhash.xxh3_64_hexdigest(repr((entries.VERSION, context.payload_shape, split)).encode())
    return f"{os.environ.get('AS_MODEL_VERSION', 'paddock')}-{context.model_identity.hex()}-{layout}"
