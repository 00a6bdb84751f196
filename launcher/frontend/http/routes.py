"""The table of routes, and who may call each. `control.py` and `views.py` add the routes for operators."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ipc.errors import Refused
from launcher.frontend.dialects.anthropic.exchanges import CountTokens, CreateMessage
from launcher.frontend.dialects.completions.exchanges import ChatCompletion
from launcher.frontend.dialects.paths import why_lacking
from launcher.frontend.dialects.responses.exchange import CreateResponse
from launcher.frontend.dialects.tokenizer import Tokenize
from launcher.frontend.errors import ApiError, drop_frames, printable
from launcher.frontend.fields import Json
from launcher.frontend.http.access import Access
from launcher.frontend.http.origins import with_origins
from launcher.frontend.http.request_id import reply_of, with_request_ids
from launcher.frontend.http.requests import Requests
from launcher.frontend.http.responses import AnswerResponse, ErrorResponse, json_response
from launcher.frontend.service import Service
from launcher.frontend.spec import check_model_name
from launcher.protocol.tenants import Tenant

Handler = Callable[[Request], Awaitable[Response]]
Check = Callable[[Mapping[str, str], str], Tenant | None]


class Routes:
    def __init__(self, service: Service, access: Access, allowed_origins: Sequence[str] = ()) -> None:
        self._service = service
        self._created = int(time.time())
        self.requests = requests = Requests(service)

        table: list[tuple[str, str, Check | None, Handler]] = [
            ("POST", "/v1/chat/completions", access.check_use, partial(requests.chat, ChatCompletion)),
            ("POST", "/v1/completions", access.check_use, requests.complete),
            ("POST", "/v1/responses", access.check_use, partial(requests.chat, CreateResponse)),
            ("POST", "/v1/messages", access.check_use, partial(requests.chat, CreateMessage)),
            ("POST", "/v1/messages/count_tokens", access.check_use, partial(requests.count, CountTokens)),
            ("POST", "/tokenize", access.check_use, partial(requests.count, Tokenize)),
            ("POST", "/detokenize", access.check_use, requests.detokenize),
            ("GET", "/ping", None, self._ping),
            ("GET", "/health", None, self._health),
            ("GET", "/v1/models", access.check_use, self._list_models),
            ("GET", "/v1/models/{name:path}", access.check_use, self._get_model),
            ("GET", "/openapi.json", access.check_use, self._openapi),
        ]
        app = self._starlette = Starlette()
        app.router.redirect_slashes = False
        app.add_exception_handler(HTTPException, _no_such_route)
        app.add_exception_handler(Exception, _internal_error)
        for method, path, check, handler in table:
            self.add(method, path, check, handler)
        self.app = with_request_ids(with_origins(app, allowed_origins))

    def add(self, method: str, path: str, check: Check | None, handler: Handler) -> None:
        self._starlette.add_route(path, endpoint(path, check, handler), [method])

    async def _ping(self, request: Request) -> Response:
        return json_response({})

    async def _health(self, request: Request) -> Response:
        self._service.ready_model()
        return json_response({})

    async def _list_models(self, request: Request) -> Response:
        return json_response(
            {"object": "list", "data": list(map(self._model_card, self._service.loaded_model().names))}
        )

    async def _get_model(self, request: Request) -> Response:
        model, name = self._service.loaded_model(), request.path_params["name"]
        check_model_name(model, name)
        return json_response(self._model_card(name or model.name))

    def _model_card(self, name: str) -> Json:
        # Until the cluster has started, the model's length may yet be lowered to fit the pools.
        model = self._service.loaded_model() if self._service.standing.has_served else self._service.ready_model()
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "paddock",
            "max_model_len": model.max_model_len,
        }

    async def _openapi(self, request: Request) -> Response:
        # Imported here, since it imports the modules that add their routes to this one.
        from launcher.frontend.http.openapi.document import describe_api

        return json_response(await asyncio.to_thread(describe_api, self._service.loaded_model()))


def endpoint(path: str, check: Check | None, handler: Handler) -> Handler:
    route = path.replace(":path", "")

    async def respond(request: Request) -> Response:
        reply_of(request.scope).route = route
        try:
            if check and (tenant := check(request.headers, request.client.host if request.client else "")):
                reply_of(request.scope).tenant = tenant
            response = await handler(request)
        except (ApiError, Refused) as error:
            drop_frames(error)
            response = ErrorResponse(error if isinstance(error, ApiError) else ApiError(400, str(error)))
        if not isinstance(response, AnswerResponse):  # That one keeps the body until its first token.
            request.scope["state"].pop("body", None)  # The state is in a cycle, and would keep it until a collection.
        return response

    return respond


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {printable(request.scope['path'])}"
    if error.status_code == 404 and (why := why_lacking(request.scope["path"])):
        return ErrorResponse(ApiError(404, f"{message}. Paddock lacks this route: {why}.", code="unsupported_route"))
    response = ErrorResponse(ApiError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response


async def _internal_error(request: Request, error: Exception) -> Response:
    return ErrorResponse(ApiError(500, "The server failed on this request; its log has the cause."))
