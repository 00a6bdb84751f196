"""The `redis` backend: one string for each block, in Redis or Valkey. The server's own policy evicts."""

# mypy: disable-error-code="no-untyped-call"

import re
from typing import cast
from urllib.parse import urlsplit

import redis

from cache_manager.stores.protocol import Block, Bytes, StoreContext

_TIMEOUT_S = 5.0


class RedisStore:
    def __init__(self, context: StoreContext) -> None:
        self._pool = _make_pool(context.url, f"paddock-{context.role}")
        self._client = redis.Redis(connection_pool=self._pool)

    @staticmethod
    def check_url(url: str) -> None:
        try:
            _make_pool(url, "paddock").make_connection()  # This does not connect.
            parts = urlsplit(url)
        except (ValueError, TypeError, redis.RedisError):
            # Their text may quote a piece of a password that was not escaped.
            raise ValueError("redis-py does not accept its scheme, its port or one of its options") from None
        if not (parts.path if parts.scheme == "unix" else parts.hostname and re.fullmatch(r"/?\d*", parts.path)):
            raise ValueError("it needs a host and at most a database number, or a socket's path")
        if "@" in parts.query + parts.fragment:
            raise ValueError("its password must be percent-encoded")

    def get(self, block: Block, entry: Bytes) -> bool:
        value = cast(bytes | None, self._client.get(_name(block)))
        if value is None or len(value) != entry.size:
            return False
        entry.data[:] = value
        return True

    def put(self, block: Block, entry: Bytes) -> None:
        self._client.set(_name(block), entry.data)

    def close(self) -> None:
        self._pool.disconnect()


def _make_pool(url: str, client_name: str) -> redis.BlockingConnectionPool:
    """A pool of one: threads take turns on a single connection, which is made again after it breaks."""
    defaults = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S, "timeout": _TIMEOUT_S}
    defaults["socket_read_size"] = 2**21  # Blocks arrive in half the time that redis-py's 64 KiB takes.
    fixed = {"max_connections": 1, "client_name": client_name, "decode_responses": False}
    return redis.BlockingConnectionPool(**defaults | redis.connection.parse_url(url) | fixed)


def _name(block: Block) -> str:
    return f"paddock:{block.key.hex()}"
