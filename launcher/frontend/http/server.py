"""The HTTP server.

It drives uvicorn's connections directly: `uvicorn.Server` would take over the signals and wake ten times a second.
"""

import asyncio
import logging
import socket
import sys
from asyncio.sslproto import SSLProtocol
from collections.abc import Sequence
from contextlib import ExitStack, closing

from starlette.types import ASGIApp
from uvicorn.config import Config
from uvicorn.server import ServerState

from launcher.frontend.heap import map_large_allocations
from launcher.frontend.http.access import Access
from launcher.frontend.http.connection import HEAD_DEADLINE_S, Connection
from launcher.frontend.http.control import ControlRoutes
from launcher.frontend.http.routes import Routes
from launcher.frontend.http.views import Views
from launcher.frontend.service import Service

_ACCEPTS_AT_A_TIME = 8  # So a burst of connections is spread over the front ends.
_TLS_BUFFER_BYTES = 32 << 10  # asyncio would take 256 KiB for each connection, before it has sent anything.
_FLUSH_S = 0.8
_UNWIND_S = 0.2
_POLL_S = 0.01
_GIL_SWITCH_S = 0.0005  # The event loop waits this long for the GIL while a thread prepares a request.


class ApiServer:
    def __init__(
        self,
        service: Service,
        access: Access,
        listener: socket.socket,
        metrics_listener: socket.socket | None = None,
        allowed_origins: Sequence[str] = (),
        *,
        certificate: int | None = None,
        traces_endpoint: str | None = None,
    ) -> None:
        """`certificate` is a descriptor of the key and the chain. The metrics' listener never uses it."""
        self._certfiles = {} if certificate is None else {listener: f"/proc/self/fd/{certificate}"}
        self._routes = Routes(service, access, allowed_origins)
        self._apps: dict[socket.socket, ASGIApp] = {listener: self._routes.app}
        self._at_close = ExitStack()
        if traces_endpoint:
            from launcher.frontend.tracing.collector import Collector  # It needs an extra.

            collector = self._at_close.enter_context(closing(Collector(traces_endpoint)))
            self._apps[listener] = collector.watch(self._routes.app)
        views = Views(service)
        views.add_to(self._routes, access)
        ControlRoutes(service, self._routes).add_to(access)
        if metrics_listener:
            self._apps[metrics_listener] = views.metrics_app()
        self._state = ServerState()
        self._listening = ExitStack()

    @property
    def owes_answers(self) -> bool:
        """A stop also waits for requests that are being prepared, and for clients that are still reading."""
        return any(each.owes_answer for each in self._connections())

    async def start(self) -> None:
        map_large_allocations()
        sys.setswitchinterval(_GIL_SWITCH_S)
        SSLProtocol.max_size = _TLS_BUFFER_BYTES
        for listener, app in self._apps.items():
            await self._serve(listener, app)

    async def _serve(self, listener: socket.socket, app: ASGIApp) -> None:
        config = Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,  # a header must not make a peer look like loopback
            timeout_keep_alive=HEAD_DEADLINE_S,
            ssl_certfile=self._certfiles.get(listener),
        )
        config.load()
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(config, self._state, {}),
            sock=listener,
            backlog=_ACCEPTS_AT_A_TIME,
            ssl=config.ssl,
            ssl_handshake_timeout=HEAD_DEADLINE_S if config.ssl else None,
        )
        self._listening.callback(server.close)

    async def close(self, reason: str) -> None:
        """After the drain: stop listening, end each open request with an error, and let the clients read it."""
        self._listening.close()
        self._routes.requests.close(reason)
        for connection in self._connections():
            connection.shutdown()
        await self._settle(_FLUSH_S)
        for connection in self._connections():
            connection.transport.abort()
        await self._settle(_UNWIND_S)
        # What is left waits on the cluster. uvicorn would log each cancellation as a crash.
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
        for task in self._state.tasks:
            task.cancel()
        await self._settle(_UNWIND_S)
        self._at_close.close()

    def _connections(self) -> list[Connection]:
        return [each for each in self._state.connections if isinstance(each, Connection)]

    async def _settle(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while (self._state.connections or self._state.tasks) and loop.time() < deadline:
            await asyncio.sleep(_POLL_S)
