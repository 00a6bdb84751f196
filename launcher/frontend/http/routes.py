"""The routes, and who may call each."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ipc.errors import Refused
from launcher.frontend.chat import Chat, chat_spec, with_images
from launcher.frontend.dialects.anthropic.exchanges import CountTokens, CreateMessage
from launcher.frontend.dialects.completions.exchanges import ChatCompletion, TextCompletion
from launcher.frontend.dialects.exchange import ChatExchange, CountExchange, Formatter
from launcher.frontend.dialects.paths import why_lacking
from launcher.frontend.dialects.responses.exchange import CreateResponse
from launcher.frontend.dialects.tokenizer import Tokenize, detokenize
from launcher.frontend.errors import ApiError, drop_frames, printable, unavailable
from launcher.frontend.fields import Json
from launcher.frontend.generation import Generation, held_bytes
from launcher.frontend.http.access import Access
from launcher.frontend.http.answering import Answering
from launcher.frontend.http.intake import Intake
from launcher.frontend.http.origins import with_origins
from launcher.frontend.http.preparation import Preparation
from launcher.frontend.http.request_id import reply_of, with_request_ids
from launcher.frontend.http.responses import AnswerResponse, ErrorResponse, json_response
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.grammar.checker import GrammarChecker
from launcher.frontend.prompt.media.prompt import Prompt
from launcher.frontend.service import Service
from launcher.frontend.spec import RequestSpec, check_model_name
from launcher.protocol.front_ends import STARTING
from launcher.protocol.tenants import Tenant

Handler = Callable[[Request], Awaitable[Response]]
Check = Callable[[Mapping[str, str], str], Tenant | None]
Prepare = Callable[[ServedModel, Preparation], Awaitable[tuple[RequestSpec, Formatter]]]
T = TypeVar("T")


class Routes:
    def __init__(self, service: Service, access: Access, allowed_origins: Sequence[str] = ()) -> None:
        self._service = service
        self._created = int(time.time())
        self._intake = Intake()
        self._grammars = GrammarChecker()
        self._preparations: set[Preparation] = set()
        self._open_answers: set[Answering] = set()
        service.on_new_model = self._supersede

        table: list[tuple[str, str, Check | None, Handler]] = [
            ("POST", "/v1/chat/completions", access.check_use, self._chat(ChatCompletion)),
            ("POST", "/v1/completions", access.check_use, partial(self._answer, self._read_completion)),
            ("POST", "/v1/responses", access.check_use, self._chat(CreateResponse)),
            ("POST", "/v1/messages", access.check_use, self._chat(CreateMessage)),
            ("POST", "/v1/messages/count_tokens", access.check_use, partial(self._count, CountTokens)),
            ("POST", "/tokenize", access.check_use, partial(self._count, Tokenize)),
            ("POST", "/detokenize", access.check_use, self._detokenize),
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

    def close(self, reason: str) -> None:
        for request in self._preparations | {answer.generation for answer in self._open_answers}:
            request.fail(ApiError(503, reason))
        self._grammars.close()

    async def read(self, request: Request, parse: Callable[[bytes], T]) -> T:
        """The body of a request that is not for the model."""
        with self._preparing(request) as preparation:
            return await self._intake.take(preparation, parse)

    def _supersede(self) -> None:
        for answer in self._open_answers:
            answer.generation.supersede()

    def _model(self) -> ServedModel:
        if self._service.model is None:
            raise unavailable(self._service.standing.unready or STARTING)
        return self._service.model

    def _ready_model(self) -> ServedModel:
        model = self._model()
        if reason := self._service.standing.unready:
            raise unavailable(reason)
        return model

    def _admit(self, request: Request) -> ServedModel:
        model = self._ready_model()
        request.state.admitted = True  # From here on, a drain waits for it.
        return model

    @contextmanager
    def _preparing(self, request: Request) -> Iterator[Preparation]:
        self._preparations.add(preparation := Preparation(request))
        try:
            with preparation.running():
                yield preparation
        finally:
            self._preparations.remove(preparation)

    async def _answer(self, prepare: Prepare, request: Request) -> Response:
        """The one place where a request's jobs are submitted, whatever its dialect."""

        async def begin(was_accepted: bool) -> tuple[Generation, Formatter]:
            model = None
            while not model or model is not self._model():  # An update may change it meanwhile.
                model = self._model()
                with self._preparing(request) as preparation:
                    spec, formatter = await prepare(model, preparation)
            reply = reply_of(request.scope)
            reply.reply_id = formatter.id
            if reply.timeline:
                reply.timeline.model = model.name
            return Generation(self._service.journals, spec, model, reply, was_accepted=was_accepted), formatter

        self._admit(request)
        return AnswerResponse(Answering(*await begin(False), begin, request.scope["state"]), self._open_answers)

    async def _read_chat(
        self, dialect: type[ChatExchange], model: ServedModel, preparation: Preparation
    ) -> tuple[RequestSpec, Formatter]:
        (exchange, chat), lifted = await self._intake.take_chat(preparation, partial(dialect.read, model))
        reply = reply_of(preparation.request.scope)
        exchange.log_omissions(reply.request_id)

        async def check(prompt: Prompt) -> None:
            await self._check(preparation, chat_spec(model, chat, prompt))

        with exchange.in_own_terms():
            spec = chat_spec(model, chat, await with_images(model, chat, lifted, reply.tenant, check))
            if not chat.images:
                await self._check(preparation, spec)
        return spec, exchange.formatter(model, spec)

    async def _read_completion(self, model: ServedModel, preparation: Preparation) -> tuple[RequestSpec, Formatter]:
        exchange, spec = await self._intake.take(preparation, partial(TextCompletion.read, model))
        with exchange.in_own_terms():
            await self._check(preparation, spec)
        return spec, exchange.formatter(model, spec)

    def _chat(self, dialect: type[ChatExchange]) -> Handler:
        return partial(self._answer, partial(self._read_chat, dialect))

    async def _count(self, dialect: type[CountExchange], request: Request) -> Response:
        model = self._admit(request)
        with self._preparing(request) as preparation:
            (exchange, written), lifted = await self._intake.take_chat(preparation, partial(dialect.read, model))
            with exchange.in_own_terms():
                if isinstance(written, Chat):
                    written = (await with_images(model, written, lifted, reply_of(request.scope).tenant)).tokens
        return json_response(exchange.reply(model, written))

    async def _detokenize(self, request: Request) -> Response:
        model = self._admit(request)
        with self._preparing(request) as preparation:
            body = await self._intake.take(preparation, partial(detokenize, model))
        return json_response(body)

    async def _check(self, preparation: Preparation, spec: RequestSpec) -> None:
        preparation.claim.grow(held_bytes(spec))
        if spec.grammar:
            await self._grammars.check(spec.grammar)

    async def _ping(self, request: Request) -> Response:
        return json_response({})

    async def _health(self, request: Request) -> Response:
        self._ready_model()
        return json_response({})

    async def _list_models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._model_card, self._model().names))})

    async def _get_model(self, request: Request) -> Response:
        model, name = self._model(), request.path_params["name"]
        check_model_name(model, name)
        return json_response(self._model_card(name or model.name))

    def _model_card(self, name: str) -> Json:
        # Until the cluster has started, the model's length may yet be lowered to fit the pools.
        model = self._model() if self._service.standing.has_served else self._ready_model()
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "paddock",
            "max_model_len": model.max_model_len,
        }

    async def _openapi(self, request: Request) -> Response:
        from launcher.frontend.http.openapi.document import describe_api  # It imports routes that are added to these.

        return json_response(await asyncio.to_thread(describe_api, self._model()))


def endpoint(path: str, check: Check | None, handler: Handler) -> Handler:
    route = path.replace(":path", "")

    async def respond(request: Request) -> Response:
        reply_of(request.scope).route = route
        try:
            if check and (tenant := check(request.headers, request.client.host if request.client else "")):
                reply_of(request.scope).tenant = tenant
            return await handler(request)
        except (ApiError, Refused) as error:
            drop_frames(error)
            request.scope["state"].pop("body", None)  # The state is in a cycle, and would keep it until a collection.
            return ErrorResponse(error if isinstance(error, ApiError) else ApiError(400, str(error)))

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
