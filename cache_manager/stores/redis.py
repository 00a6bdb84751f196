"""The `redis` backend: one string for each block, in Redis, Valkey or a cluster of either. Their policy evicts."""

# mypy: disable-error-code="no-untyped-call"

import re
import threading
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import redis

from cache_manager.stores.protocol import Block, Bytes, StoreContext

_TIMEOUT_S = 5.0
_TIMEOUTS: dict[str, Any] = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S}


class RedisStore:
    def __init__(self, context: StoreContext) -> None:
        self._pool = _make_pool(context.url, f"paddock-{context.role}")
        self._client: redis.Redis | redis.RedisCluster = redis.Redis(connection_pool=self._pool)
        self._url, self._switching = context.url, threading.Lock()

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
        value = self._call("GET", _name(block))
        if value is None or len(value) != entry.size:
            return False
        entry.data[:] = value
        return True

    def put(self, block: Block, entry: Bytes) -> None:
        self._call("SET", _name(block), entry.data)

    def close(self) -> None:
        self._client.close()
        self._pool.disconnect()

    def _call(self, *command: object) -> Any:
        """A node of a Redis Cluster shows what it is by sending a key elsewhere."""
        try:
            return self._client.execute_command(*command)
        except redis.ResponseError as error:
            # Older releases of redis-py know this error only by its text.
            if not (isinstance(error, redis.exceptions.MovedError) or str(error).startswith("MOVED ")):
                raise
        with self._switching:
            if not isinstance(self._client, redis.RedisCluster):
                self._client = redis.RedisCluster.from_url(self._url, **_TIMEOUTS)
        return self._client.execute_command(*command)


def _make_pool(url: str, client_name: str) -> redis.BlockingConnectionPool:
    """A pool of one: threads take turns on a single connection, which is made again after it breaks."""
    defaults = _TIMEOUTS | {"timeout": _TIMEOUT_S}
    defaults["socket_read_size"] = 2**21  # Blocks arrive in half the time that redis-py's 64 KiB takes.
    fixed = {"max_connections": 1, "redis_connect_func": partial(_greet, client_name), "decode_responses": False}
    return redis.BlockingConnectionPool(**defaults | redis.connection.parse_url(url) | fixed)


def _greet(name: str, connection: redis.Connection) -> None:
    """redis-py's own `client_name` fails the connection where naming is forbidden, as on managed services."""
    connection.on_connect()
    connection.send_command("CLIENT", "SETNAME", name)
    with suppress(redis.ResponseError):
        connection.read_response()


def _name(block: Block) -> str:
    return f"paddock:{block.key.hex()}"
