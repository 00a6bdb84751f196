"""Serves this manager's blocks to those of other hosts, on a thread beside the message loop.

It holds no block: the controller keeps a source's lease until the fetch has ended.
"""

import math
import secrets
import threading
from collections.abc import Callable
from typing import Any

import zmq

from cache_manager.peers.frames import NUMBER, WINDOW, Request
from cache_manager.peers.link import PeerLink
from cache_manager.pools.copies import copy_blocks
from cache_manager.pools.interface import Pool
from ipc.curve import secure_server, tcp_address

_HEARTBEAT_MS = 30_000  # closes the connections of hosts that have vanished


class PeerServer:
    def __init__(self, link: PeerLink, pools: dict[str, list[Pool]], on_fatal: Callable[[BaseException], None]) -> None:
        """`pools` are by replica, then rank. Their owner goes on adding and removing them."""
        self._link, self._pools, self._on_fatal = link, pools, on_fatal
        self._id = secrets.token_bytes(8)
        self._socket = link.socket(zmq.ROUTER)
        self._socket.sndhwm = self._socket.rcvhwm = 4 * WINDOW  # What a peer asks for beyond that is dropped.
        self._socket.heartbeat_ivl = _HEARTBEAT_MS
        secure_server(self._socket, link.settings.secret)
        self._socket.bind(tcp_address(link.settings.bind, link.settings.port))
        port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self.address = f"{tcp_address(link.settings.host, port)}/{self._id.hex()}"
        threading.Thread(target=self._serve, name="peer-server", daemon=True).start()

    def _serve(self) -> None:
        try:
            while True:
                peer, *frames = self._socket.recv_multipart()
                try:
                    (frame,) = frames
                    request = self._link.pieces.decode(frame)
                except ValueError:
                    self._link.dropped_frames += 1
                    continue
                self._socket.send_multipart(
                    [peer, NUMBER.pack(request.number), self._answer(peer, request)], copy=False
                )
        except BaseException as error:
            self._on_fatal(error)

    def _answer(self, peer: bytes, request: Request) -> Any:
        pools = self._pools.get(request.replica)
        if request.server != self._id or not pools or max(request.blocks) >= pools[0].array.shape[2]:
            return b""
        shape = self._link.pieces.shape(request.layers, len(request.blocks))
        piece = self._link.carrier.stage((peer, request.number % WINDOW), math.prod(shape))
        staged = Pool("cpu", piece.reshape(shape), first_layer=request.layers.start)
        copy_blocks(pools, [staged], [(block, i) for i, block in enumerate(request.blocks)])
        return self._link.carrier.frame(piece)
