"""uvicorn's HTTP connection, with the deadlines and the bound on a request's head that it lacks."""

import asyncio
import resource
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

HEAD_DEADLINE_S = 60  # from the connection's start, or from the end of its last reply
READ_DEADLINE_S = 120  # for a client to take any of what has been sent to it
MAX_HEAD_BYTES = 64 << 10
_CONNECTIONS_SHARE = 0.75  # of the descriptors. The rest are kept for starting workers.


class Connection(HttpToolsProtocol):
    _head_timer: asyncio.TimerHandle | None = None  # set while a request's head is awaited
    _head_bytes = 0
    _answering: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, READ_DEADLINE_S * 1000)
        self._await_head()
        if len(self.connections) > _CONNECTIONS_SHARE * resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            transport.close()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_timer:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's head is too large.")

    def on_headers_complete(self) -> None:
        self._stop_awaiting_head()
        super().on_headers_complete()
        if not self.pipeline:
            self._answering = self.cycle

    def on_response_complete(self) -> None:
        if self.pipeline:
            self._answering, _ = self.pipeline[-1]
        elif not self.transport.is_closing():
            self._await_head()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_awaiting_head()
        if self._answering:  # Of several pipelined requests, uvicorn tells only the last that its client has gone.
            self._answering.disconnected = True
            self._answering.message_event.set()
        super().connection_lost(exc)

    def _await_head(self) -> None:
        self._head_bytes = 0
        self._head_timer = self.loop.call_later(HEAD_DEADLINE_S, self.transport.close)

    def _stop_awaiting_head(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
