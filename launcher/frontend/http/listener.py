"""The port, on which the launcher listens and every front end accepts."""

import resource
import socket
from typing import Any

from launcher.frontend.errors import ApiError
from launcher.frontend.http.request_id import end_with_error, new_reply

_CONNECTIONS_SHARE = 0.75  # of the descriptors. The rest are kept for files, images and the grammars' helper.


class SharedListener(socket.socket):
    def listen(self, backlog: int = 0, /) -> None:
        """Does nothing. The launcher has set the queue's length, and asyncio would shorten it to `backlog`.

        server.py keeps `backlog` small, since it is also how many connections asyncio accepts at a time.
        """

    def accept(self) -> tuple[socket.socket, Any]:
        """The limit is kept here, so that it counts the connections that have yet to finish a TLS handshake."""
        connection, peer = super().accept()
        # A new descriptor has the lowest free number, so all below it are in use.
        if connection.fileno() > _CONNECTIONS_SHARE * resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            connection.close()
            error = ApiError(503, "It was closed unanswered, since too many connections are open: raise `ulimit -n`.")
            end_with_error(new_reply({"client": peer}), error)
            raise ConnectionAbortedError
        return connection, peer
