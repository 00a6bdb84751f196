"""`X-Request-Id`: the name that ties a request's lines in the log to its client's."""

import re
import secrets

from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_CHARACTERS = 128
_HEADER = b"x-request-id"
_UNSAFE = re.compile(rb"[^\w.:/=+@-]")


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Give each request a `state.request_id`, and repeat it in the response, whatever that is."""

    async def named(scope: Scope, receive: Receive, send: Send) -> None:
        given = next((value.strip() for name, value in scope["headers"] if name == _HEADER), b"")
        request_id = _UNSAFE.sub(b"_", given[:MAX_CHARACTERS]).decode() or f"req-{secrets.token_hex(8)}"
        scope["state"]["request_id"] = request_id

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (_HEADER, request_id.encode())]
            await send(message)

        await app(scope, receive, send_named)

    return named
