"""Which web pages may read the model's answers."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.frontend.dialects.paths import is_under

# Only these routes, and those below them, are opened to other origins. So a new route starts out closed.
_MODEL_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/models",
    "/tokenize",
    "/detokenize",
)


def with_origins(app: ASGIApp, allowed: Sequence[str]) -> ASGIApp:
    if not allowed:
        return app
    opened = CORSMiddleware(
        app,
        allow_origins=allowed,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "retry-after", "x-should-retry"],
    )

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        is_open = any(is_under(scope["path"], route) for route in _MODEL_ROUTES)
        await (opened if is_open else app)(scope, receive, send)

    return choose
