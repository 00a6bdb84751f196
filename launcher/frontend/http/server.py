"""The HTTP server, as a guest on the launcher's event loop.

It drives uvicorn's connections directly: `uvicorn.Server` would take over the signals and wake ten times a second.
"""

import asyncio
import logging
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from starlette.types import ASGIApp
from uvicorn.config import Config
from uvicorn.server import ServerState

from launcher.client.owner import hand_over, listen_for_owner
from launcher.frontend.heap import map_large_allocations
from launcher.frontend.http.access import Access
from launcher.frontend.http.connection import HEAD_DEADLINE_S, Connection
from launcher.frontend.http.routes import Routes
from launcher.frontend.http.views import Views
from launcher.frontend.model import ServedModel
from launcher.monitor.monitor import Monitor
from launcher.protocol.jobs import MAX_OPEN_JOBS, Service

log = logging.getLogger(__name__)

_FLUSH_S = 0.8
_UNWIND_S = 0.2
_POLL_S = 0.01
_GIL_SWITCH_S = 0.0005  # While a thread prepares a request, the event loop waits this long after each system call.


class ApiServer:
    def __init__(
        self,
        service: Service,
        listener: socket.socket,
        *,
        api_keys: list[str],
        admin_key: str | None,
        monitor: Monitor,
        metrics_listener: socket.socket | None,
        allowed_origins: Sequence[str] = (),
    ) -> None:
        self.model: ServedModel | None = None  # the model's routes answer 503 until it is set
        self._listener = listener
        self._access = Access(api_keys, admin_key)
        self._routes = Routes(service, self._access, lambda: self.model, allowed_origins)
        self._apps: dict[socket.socket, ASGIApp] = {listener: self._routes.app}
        views = Views(monitor, service.snapshot)
        views.add_to(self._routes, self._access)
        if metrics_listener:
            self._apps[metrics_listener] = views.metrics_app()
        self._state = ServerState()
        self._listening = ExitStack()
        service.drain_while(lambda: any(each.owes_answer for each in self._connections()))

    async def start(self) -> None:
        map_large_allocations()
        sys.setswitchinterval(_GIL_SWITCH_S)
        self._offer_owner_token()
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
        )
        config.load()
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(config, self._state, {}), sock=listener, backlog=MAX_OPEN_JOBS
        )
        self._listening.callback(server.close)

    async def close(self) -> None:
        """After the drain: stop listening, end each open request with an error, and let the clients read it."""
        self._listening.close()
        self._routes.close()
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

    def _connections(self) -> list[Connection]:
        return [each for each in self._state.connections if isinstance(each, Connection)]

    async def _settle(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while (self._state.connections or self._state.tasks) and loop.time() < deadline:
            await asyncio.sleep(_POLL_S)

    def _offer_owner_token(self) -> None:
        try:
            listener = self._listening.enter_context(listen_for_owner(self._listener.getsockname()[1]))
        except OSError as error:
            log.warning("Commands on this host will need a key: the owner's socket failed (%s).", error.strerror)
            return
        loop = asyncio.get_running_loop()
        loop.add_reader(listener, hand_over, listener, self._access.owner_token, self._listener.getsockname()[0])
        self._listening.callback(loop.remove_reader, listener)
