"""uvicorn's HTTP connection, with the deadlines and the bound on a request's head that it lacks."""

import asyncio
import fcntl
import socket
import termios

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from launcher.frontend.deadlines import Timer
from launcher.frontend.http.request_id import HEADER, new_reply, reply_of
from launcher.frontend.http.writes import ChunkWriter
from launcher.frontend.replies import REPLIES

HEAD_DEADLINE_S = 60  # from the connection's start, or from the end of its last reply
READ_DEADLINE_S = 120  # for a client to take any of what has been sent to it
MAX_HEAD_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    _head_timer: Timer | None = None  # set while a request's head is awaited
    _framing_bytes = 0  # received since a head or a piece of a body last ended. The parser holds them all.
    _answering: RequestResponseCycle | None = None
    _plain_head = b""  # of a request that offered an upgrade, without the offer

    @property
    def owes_answer(self) -> bool:
        """A request that the cluster took is being read, prepared or answered, or its answer is still on its way."""
        if not self._answering or "admitted" not in self._answering.scope["state"]:
            return False
        if self._socket.fileno() < 0:  # TLS tells of a lost connection a turn later.
            return False
        # A TLS transport that was closed cannot be asked. It holds bytes only while the socket's queue is full.
        is_buffered = self.scheme == "http" and self.transport.get_write_buffer_size()
        if not self._answering.response_complete or is_buffered:
            return True
        return any(fcntl.ioctl(self._socket.fileno(), termios.TIOCOUTQ, bytes(4)))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport.get_extra_info("socket")
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, READ_DEADLINE_S * 1000)
        self._await_head()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._framing_bytes += len(data)
        self._parse(data)
        if self._framing_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's head or trailer is too large.")

    def _parse(self, data: bytes) -> None:
        """Decline any upgrade, such as to h2c.

        The parser would skip the body of a request that offers one. So a new parser reads it again without the offer.
        """
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as upgrade:
                if not self._plain_head:  # a CONNECT, which has no route
                    return None
                data, self._plain_head = self._plain_head + data[upgrade.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)

    def send_400_response(self, msg: str) -> None:
        """Answer bytes that are not valid HTTP. If they are in a body, its route has begun, and sees a disconnect."""
        is_open = self.scope and not reply_of(self.scope).has_ended
        reply = reply_of(self.scope) if is_open else new_reply({"client": self.client})
        reply.cause = msg
        REPLIES.end(reply, 400)
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain; charset=utf-8\r\nconnection: close\r\n"
        head += b"content-length: %d\r\n%b: %b\r\n\r\n" % (len(msg), HEADER, reply.request_id.encode())
        self.transport.write(head + msg.encode())
        self.transport.close()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._framing_bytes = 0
        if not self._plain_head:
            super().on_message_complete()

    def on_headers_complete(self) -> None:
        self._framing_bytes = 0
        if self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT":
            start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            lines = [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
            self._plain_head = b"\r\n".join([start, *lines, b"", b""])
            return
        self._stop_awaiting_head()
        self.scope["state"]["chunk_writer"] = ChunkWriter(self.transport, self.flow)
        super().on_headers_complete()
        if not self.pipeline:
            self._answering = self.cycle

    def on_response_complete(self) -> None:
        if self.pipeline:
            self._answering, _ = self.pipeline[-1]
        elif not self.transport.is_closing():
            self._await_head()
        super().on_response_complete()

    def timeout_keep_alive_handler(self) -> None:
        """Does nothing. The head's deadline closes an idle connection, and unlike uvicorn's it allows for a stall."""

    def eof_received(self) -> None:
        """The client has gone. `connection_lost` would say so only once the transport has sent all that it holds."""
        self._give_up_answering()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_awaiting_head()
        self._give_up_answering()
        super().connection_lost(exc)

    def _give_up_answering(self) -> None:
        if self._answering:  # Of several pipelined requests, uvicorn tells only the last that its client has gone.
            self._answering.disconnected = True
            self._answering.message_event.set()

    def _await_head(self) -> None:
        self._head_timer = Timer(HEAD_DEADLINE_S, self.transport.close)

    def _stop_awaiting_head(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
