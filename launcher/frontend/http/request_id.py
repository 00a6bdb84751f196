"""Gives each request its `X-Request-Id`, which ties its lines in the log to the client's, and records how it ends."""

import asyncio
import re
import secrets
from collections.abc import Mapping
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from launcher.frontend.errors import ApiError, printable
from launcher.frontend.replies import CLIENT_LEFT, REPLIES, Reply

MAX_CHARACTERS = 128
HEADER = b"x-request-id"
_UNSAFE = re.compile(rb"[^\w.:/=+@-]")
_CAUSE_CHARACTERS = 500


def clean_id(given: bytes) -> str:
    """A client's id as the log has it."""
    return _UNSAFE.sub(b"_", given.strip()[:MAX_CHARACTERS]).decode()


def new_reply(scope: Mapping[str, Any]) -> Reply:
    """`scope` may be of a request whose head was never whole."""
    given = next((value for name, value in scope.get("headers", []) if name == HEADER), b"")
    request_id = clean_id(given) or f"req-{secrets.token_hex(8)}"
    asked = f"{scope['method']} {printable(scope['path'])}" if "path" in scope else "an unread request"
    return Reply(request_id, f"{asked} from {scope['client'][0]}" if scope.get("client") else asked)


def reply_of(scope: Mapping[str, Any]) -> Reply:
    if "reply" not in scope["state"]:
        scope["state"]["reply"] = new_reply(scope)
    reply: Reply = scope["state"]["reply"]
    return reply


def end_with_error(reply: Reply, error: ApiError) -> None:
    """Count and log the reply. A 400 is logged without its message, which may quote the prompt."""
    fault = error.code or "invalid_request"
    if error.param:
        fault += f" in {error.param}"
    reply.cause = printable(fault if error.status == 400 else str(error), _CAUSE_CHARACTERS)
    REPLIES.end(reply, error.status)


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Repeat each request's id in its response, and count that response, whatever it is."""

    async def named(scope: Scope, receive: Receive, send: Send) -> None:
        reply, status = reply_of(scope), 0

        async def send_named(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (HEADER, reply.request_id.encode())]
                status = message["status"]
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                REPLIES.end(reply, status)

        try:
            await app(scope, receive, send_named)
        except asyncio.CancelledError:
            end_with_error(reply, ApiError(503, "The server is stopping."))
            raise
        except Exception as error:
            end_with_error(reply, ApiError(500, f"The server raised {type(error).__name__}."))
            raise
        REPLIES.end(reply, CLIENT_LEFT)

    return named
