"""The `mooncake` backend: one object for each block in Mooncake's distributed store, whose master evicts."""

import os
import socket
import threading
from dataclasses import dataclass
from urllib.parse import urlsplit

import numpy as np
from mooncake.store import MooncakeDistributedStore

from cache_manager.stores import entries
from cache_manager.stores.protocol import Block, Bytes, StoreContext
from cache_manager.stores.urls import gib_option, parse_options

_TIMEOUT_S = 5
_BUFFER_BLOCKS = 4  # Blocks pass through the client's own buffer, one at a time.
_DEFAULT_OPTIONS = {
    "local_hostname": "127.0.0.1",
    "metadata_server": "P2PHANDSHAKE",
    "protocol": "tcp",
    "rdma_devices": "",
    "segment_gib": "0",  # Memory lent from here would take its blocks with it at a restart.
}
_NO_ROOM = -200


class MooncakeStore:
    def __init__(self, context: StoreContext) -> None:
        settings = _parse(context.url)
        # `setup` holds the GIL, and by default tries a dead master for 90 s: the cache manager would freeze.
        os.environ.setdefault("MC_STORE_CLIENT_SETUP_RETRIES", "1")
        os.environ.setdefault("MC_RPC_TIMEOUT_MS", str(_TIMEOUT_S * 1000))
        _require_answer(settings.master_host, settings.master_port)

        self._client = MooncakeDistributedStore()
        options = settings.options
        _checked(
            self._client.setup(
                options["local_hostname"],
                options["metadata_server"],
                settings.segment_bytes,
                _BUFFER_BLOCKS * entries.size(context),
                options["protocol"],
                options["rdma_devices"],
                settings.master,
            )
        )
        self._lock = threading.Lock()  # The client must not be closed under a call.
        self._is_closed = False  # A call to a closed client crashes the process, and one may be waiting for the lock.

    @staticmethod
    def check_url(url: str) -> None:
        _parse(url)

    def get(self, block: Block, entry: Bytes) -> bool:
        name = _name(block)
        with self._lock:
            # Mooncake logs an error for each get that misses, and none for this.
            if self._is_closed or not _checked(self._client.is_exist(name)):
                return False
            value = self._client.get_buffer(name)
            if value is None or value.size() != entry.size:
                return False
            entry[:] = np.frombuffer(value, np.uint8)
            del value  # It is a piece of the client's buffer.
        return True

    def put(self, block: Block, entry: Bytes) -> None:
        with self._lock:
            result = 0 if self._is_closed else self._client.upsert(_name(block), entry.data)
        if result == _NO_ROOM:
            raise OSError("Mooncake has no room: start a mooncake_client that lends memory, or set segment_gib")
        _checked(result)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._client.close()


@dataclass(frozen=True)
class _Settings:
    master: str
    master_host: str
    master_port: int
    segment_bytes: int
    options: dict[str, str]


def _parse(url: str) -> _Settings:
    parts = urlsplit(url)
    if parts.scheme != "mooncake" or "@" in url or parts.path.strip("/") or not parts.hostname or not parts.port:
        raise ValueError("it needs the scheme mooncake, and the master's host and port alone")
    options = parse_options(parts.query, _DEFAULT_OPTIONS)
    return _Settings(parts.netloc, parts.hostname, parts.port, gib_option(options, "segment_gib"), options)


def _require_answer(host: str, port: int) -> None:
    """The kernel accepts connections for a hung master too, but only a live one hangs up when we do."""
    with socket.create_connection((host, port), _TIMEOUT_S) as connection:
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(f"Mooncake returned error {result}")
    return result


def _name(block: Block) -> str:
    return f"paddock:{block.key.hex()}"
