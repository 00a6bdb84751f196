"""Carries pieces with Mooncake's transfer engine, over RDMA where it finds a device and otherwise over TCP.

The answer to a request says where the piece waits, and the fetching side reads it from there. The engine is neither
authenticated nor able to cancel a read, so it is shown only these buffers, never a pool, and a piece counts only if
it has the checksum that came over CURVE.
"""

import importlib
import logging
import os
import queue
import socket
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import xxhash

from cache_manager.peers.frames import WINDOW, Pieces
from cache_manager.stores.calls import CallThreads
from cache_manager.stores.protocol import Bytes
from ipc.addresses import bracketed
from ipc.messages import PeerSettings

log = logging.getLogger(__name__)
_OUTGOING = 16 * WINDOW  # With more than 16 fetches at once, a piece may be overwritten: a miss.
_READERS = 8
_RETRY_S = 5.0
_NOTE = struct.Struct("<HQQ16s")  # the engine's port, the piece's address, its size, its checksum


class Mooncake:
    def __init__(self, settings: PeerSettings, pieces: Pieces) -> None:
        host = _guess_address(settings.host) if settings.host in ("0.0.0.0", "::") else settings.host
        self._host = bracketed(host)
        with _environment(settings):
            self._engine_class = importlib.import_module("mooncake.engine").TransferEngine
        self._engine: Any = None
        self._buffers = np.empty((_OUTGOING + _READERS, pieces.max_bytes), np.uint8)
        self._outgoing: OrderedDict[Hashable, Bytes] = OrderedDict(enumerate(self._buffers[:_OUTGOING]))
        self._incoming: queue.SimpleQueue[Bytes] = queue.SimpleQueue()
        for buffer in self._buffers[_OUTGOING:]:
            self._incoming.put(buffer)
        self._readers = CallThreads(_READERS)
        if not self._start():
            log.warning("Mooncake's transfer engine cannot start. Until it does, KV from other hosts is computed here.")
            threading.Thread(target=self._keep_starting, name="mooncake-start", daemon=True).start()

    def stage(self, slot: Hashable, size: int) -> Bytes:
        self._outgoing[slot] = self._outgoing.pop(slot if slot in self._outgoing else next(iter(self._outgoing)))
        return self._outgoing[slot][:size]

    def frame(self, piece: Bytes) -> bytes:
        if not self._engine:
            return b""
        return _NOTE.pack(
            self._engine.get_rpc_port(), piece.ctypes.data, piece.size, xxhash.xxh3_128_digest(piece.data)
        )

    def collect(self, host: str, frame: memoryview) -> Future[Bytes]:
        if len(frame) != _NOTE.size or _NOTE.unpack(frame)[2] > self._buffers.shape[1]:
            raise ValueError("it names no piece")
        return self._readers.submit(lambda: self._read(host, *_NOTE.unpack(frame)))

    def _start(self) -> bool:
        engine, buffers = self._engine_class(), self._buffers
        failed = engine.initialize(self._host, "P2PHANDSHAKE", "tcp", "")  # It finds RDMA whatever is named here.
        if not failed and not engine.register_memory(buffers.ctypes.data, buffers.nbytes):
            self._engine = engine
        return self._engine is not None

    def _keep_starting(self) -> None:
        """It cannot bind fixed ports while the kernel remembers a dead manager's connections, for a minute or two."""
        while not self._start():
            time.sleep(_RETRY_S)
        log.info("Mooncake's transfer engine has started.")

    def _read(self, host: str, port: int, address: int, size: int, checksum: bytes) -> Bytes:
        buffer = self._incoming.get_nowait()
        try:
            if not self._engine or self._engine.transfer_sync_read(f"{host}:{port}", buffer.ctypes.data, address, size):
                raise ConnectionError("Mooncake's transfer engine could not read a piece")
            piece = buffer[:size].copy()  # A read that was given up may yet write to the buffer.
        finally:
            self._incoming.put(buffer)
        if xxhash.xxh3_128_digest(piece.data) != checksum:
            raise ConnectionError("a piece arrived damaged")
        return piece


def _guess_address(wildcard: str) -> str:
    """The engine tells its peers where to connect, so it must know before any has."""
    family, local = (socket.AF_INET6, "::1") if ":" in wildcard else (socket.AF_INET, "127.0.0.1")
    known = [each.address for nic in psutil.net_if_addrs().values() for each in nic if each.family == family]
    address = next((each for each in known if each != local and "%" not in each), local)
    log.info("Mooncake is announced at %s. If other hosts cannot reach that, set --advertise-address.", address)
    return address


@contextmanager
def _environment(settings: PeerSettings) -> Iterator[None]:
    """The engine reads these as it is imported. They must not outlast that, or a Mooncake store would read them too."""
    values = {"MC_USE_IPV6": "1"} if ":" in settings.bind else {}
    if settings.port:
        values |= {"MC_MIN_RPC_PORT": str(settings.port + 1), "MC_MAX_RPC_PORT": str(settings.port + 2)}
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
