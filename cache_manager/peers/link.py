"""What a cache manager's server and its fetches share."""

from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np
import zmq

from cache_manager.peers.frames import Pieces
from cache_manager.peers.mooncake import Mooncake
from cache_manager.stores.protocol import Bytes
from ipc.kv import KVShape
from ipc.messages import PeerSettings

_MAX_FRAME_PIECES = 2  # ZMQ hangs up on a longer frame without reading it.


class Carrier(Protocol):
    """How a piece's bytes cross. Requests and answers always go over ZMQ."""

    def stage(self, slot: Hashable, size: int) -> Bytes:
        """Room for an outgoing piece. The last piece of this slot has been collected."""

    def frame(self, piece: Bytes) -> Any:
        """What the answer holds."""

    def collect(self, host: str, frame: memoryview) -> Future[Bytes]:
        """The piece, in memory that nothing writes any more. Raise ValueError if the frame is malformed."""


class InFrames:
    def stage(self, slot: Hashable, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def frame(self, piece: Bytes) -> Bytes:
        return piece

    def collect(self, host: str, frame: memoryview) -> Future[Bytes]:
        piece: Future[Bytes] = Future()
        piece.set_result(np.frombuffer(frame, np.uint8))
        return piece


class PeerLink:
    def __init__(self, settings: PeerSettings, shape: KVShape, block_size: int) -> None:
        self.settings = settings
        self.pieces = Pieces(shape, block_size)
        self.dropped_frames = 0
        self.carrier: Carrier = Mooncake(settings, self.pieces) if settings.protocol == "mooncake" else InFrames()
        # ZMQ encrypts on its context's threads. With a context of their own, pieces delay no other message.
        self._context = zmq.Context(io_threads=2)

    def socket(self, kind: int) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.linger, socket.ipv6 = 0, True
        socket.maxmsgsize = _MAX_FRAME_PIECES * self.pieces.max_bytes
        return socket
