"""A replica's pools on another host, from which blocks are fetched.

Only the fetching thread writes to a pool, from pieces that have arrived whole. So once a fetch has ended, nothing can
land late.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import zmq

from cache_manager.peers.frames import NUMBER, WINDOW, Request
from cache_manager.peers.link import PeerLink
from cache_manager.pools.copies import copy_blocks
from cache_manager.pools.interface import Pool
from cache_manager.stores.protocol import Bytes
from cache_manager.transfer import Transfer
from ipc.curve import secure_client

STALL_S = 3.0  # A peer that sends nothing for this long is given up.
_FIRST_REST_S, _LONGEST_REST_S = 1.0, 60.0  # After a stall, fetches fail at once for a time that doubles.
_CLOSE_POLL_S = 0.02
_IDLE_HEARTBEAT_MS = 30_000  # finds a connection that a firewall has forgotten before a fetch does


class Remote:
    """Its transfers take turns on one thread and one connection, so a stalled host holds up only its own."""

    def __init__(self, link: PeerLink, replica: str, address: str) -> None:
        self.address = address
        self.is_blocked = False  # The last piece that was asked for did not get through.
        self._link, self._replica = link, replica
        self._endpoint, _, server = address.rpartition("/")
        self._host = self._endpoint.removeprefix("tcp://").rpartition(":")[0]
        self._server = bytes.fromhex(server)
        self._lane = ThreadPoolExecutor(1, "fetch")
        self._waiting: deque[Transfer] = deque()  # The first is running.
        self._rest_s = self._rest_until = 0.0
        self._socket: zmq.Socket[bytes] | None = None
        self._numbers = itertools.count()
        self._closed = False

    def submit(self, transfer: Transfer, run: Callable[[], None]) -> None:
        self._waiting.append(transfer)
        self._lane.submit(run).add_done_callback(lambda _: self._waiting.popleft())

    def close(self) -> None:
        """Every fetch that has not ended fails."""
        self._closed = True
        self._lane.submit(self._hang_up)
        self._lane.shutdown(wait=False)

    def fetch(self, targets: list[Pool], pairs: list[tuple[int, int]]) -> None:
        """Copy each (from, to) pair of blocks, or raise OSError. Call it from what was submitted."""
        if time.monotonic() < self._rest_until:
            raise TimeoutError("a fetch before it stalled")
        try:
            self._pipeline(targets, pairs)
        except Exception as error:
            self._hang_up()  # The next fetch must not get this one's answers.
            if isinstance(error, TimeoutError):
                self.is_blocked = True
                self._rest_s = min(2 * self._rest_s or _FIRST_REST_S, _LONGEST_REST_S)
                self._rest_until = time.monotonic() + self._rest_s
            raise
        self._rest_s = 0.0

    def _pipeline(self, targets: list[Pool], pairs: list[tuple[int, int]]) -> None:
        socket, pieces = self._socket or self._connect(), self._link.pieces
        unasked = pieces.cut(len(pairs))
        asked: deque[tuple[Request, list[int]]] = deque()
        while True:
            for layers, share in itertools.islice(unasked, WINDOW - len(asked)):
                blocks = [block for block, _ in pairs[share]]
                request = Request(self._server, next(self._numbers), layers, blocks, self._replica)
                socket.send(request.encode(), zmq.DONTWAIT)
                asked.append((request, [block for _, block in pairs[share]]))
            if not asked:
                return
            request, places = asked.popleft()
            try:
                piece = self._receive(socket, request.number).reshape(pieces.shape(request.layers, len(places)))
            except ValueError as error:
                self._link.dropped_frames += 1
                raise ConnectionError(f"its answer is malformed: {error}") from None
            arrived = Pool("cpu", piece, first_layer=request.layers.start)
            copy_blocks([arrived], targets, [(i, block) for i, block in enumerate(places)])
            for transfer in self._waiting.copy():
                transfer.progress += 1

    def _receive(self, socket: zmq.Socket[bytes], number: int) -> Bytes:
        self._await(lambda: socket.poll(int(_CLOSE_POLL_S * 1000)))
        echo, frame = socket.recv_multipart(copy=False)
        if echo.bytes != NUMBER.pack(number):
            raise ValueError("it has the wrong number")
        if not len(frame):
            raise ConnectionError("it does not have those blocks")
        piece = self._link.carrier.collect(self._host, frame.buffer)
        self._await(lambda: wait([piece], _CLOSE_POLL_S).done)
        self.is_blocked = piece.exception() is not None  # A carrier may have ports of its own.
        return piece.result()

    def _await(self, poll: Callable[[], object]) -> None:
        """Polls are counted, not seconds, so that a pause of this process is not blamed on the peer."""
        for _ in range(int(STALL_S / _CLOSE_POLL_S)):
            if self._closed:
                raise ConnectionAbortedError("its pools were closed")
            if poll():
                return
        raise TimeoutError(f"it sent nothing for {STALL_S:g} s")

    def _connect(self) -> zmq.Socket[bytes]:
        self._socket = self._link.socket(zmq.DEALER)
        self._socket.rcvhwm, self._socket.heartbeat_ivl = 4 * WINDOW, _IDLE_HEARTBEAT_MS
        secure_client(self._socket, self._link.settings.secret)
        self._socket.connect(self._endpoint)
        return self._socket

    def _hang_up(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None
