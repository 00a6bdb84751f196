"""The two ways to write a reply's body: through the server a little at a time, or straight to the socket."""

import asyncio
from collections.abc import Iterable, Iterator

from starlette.types import Send
from uvicorn.protocols.http.flow_control import FlowControl

_WRITE_BYTES = 32 << 10  # A long reply or a backlog is sent between other clients' turns.


def gather_writes(fragments: Iterable[str]) -> Iterator[bytes]:
    text = ""
    for fragment in fragments:
        text += fragment
        if len(text) >= _WRITE_BYTES:
            yield text.encode()
            text = ""
    if text:
        yield text.encode()


async def send_each(send: Send, writes: Iterable[bytes]) -> None:
    for data in writes:
        await send({"type": "http.response.body", "body": data, "more_body": True})
        if len(data) >= _WRITE_BYTES:
            await asyncio.sleep(0)


class ChunkWriter:
    """For a reply that has begun without a Content-Length, which the server sends in chunks."""

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport, self._flow = transport, flow

    @property
    def has_room(self) -> bool:
        return not (self._flow.write_paused or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        if data:  # An empty chunk would end the reply.
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
