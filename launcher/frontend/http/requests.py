"""The handlers of requests that have a body: they read it, prepare it for the model, and submit its jobs."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from launcher.frontend.chat import Chat, chat_spec, with_images
from launcher.frontend.dialects.completions.exchanges import TextCompletion
from launcher.frontend.dialects.exchange import ChatExchange, CountExchange, Formatter
from launcher.frontend.dialects.tokenizer import detokenize
from launcher.frontend.errors import ApiError
from launcher.frontend.generation import Generation, held_bytes
from launcher.frontend.http.answering import Answering
from launcher.frontend.http.bodies import Bodies
from launcher.frontend.http.preparation import Preparation
from launcher.frontend.http.request_id import reply_of
from launcher.frontend.http.responses import AnswerResponse, json_response
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.grammar.checker import GrammarChecker
from launcher.frontend.prompt.media.prompt import Prompt
from launcher.frontend.service import Service
from launcher.frontend.spec import RequestSpec

Prepare = Callable[[ServedModel, Preparation], Awaitable[tuple[RequestSpec, Formatter]]]
T = TypeVar("T")


class Requests:
    """Keeps track of the open requests, so that an update can prepare them again and a stop can end them."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._bodies = Bodies()
        self._grammars = GrammarChecker()
        self._preparations: set[Preparation] = set()
        self._open_answers: set[Answering] = set()
        service.on_new_model = self._supersede

    async def chat(self, dialect: type[ChatExchange], request: Request) -> Response:
        return await self._answer(partial(self._read_chat, dialect), request)

    async def complete(self, request: Request) -> Response:
        return await self._answer(self._read_completion, request)

    async def count(self, dialect: type[CountExchange], request: Request) -> Response:
        model = self._admit(request)
        with self._preparing(request) as preparation:
            (exchange, written), lifted = await self._bodies.take_chat(preparation, partial(dialect.read, model))
            with exchange.in_own_terms():
                if isinstance(written, Chat):
                    written = (await with_images(model, written, lifted, reply_of(request.scope).tenant)).tokens
        return json_response(exchange.reply(model, written))

    async def detokenize(self, request: Request) -> Response:
        model = self._admit(request)
        with self._preparing(request) as preparation:
            body = await self._bodies.take(preparation, partial(detokenize, model))
        return json_response(body)

    async def read(self, request: Request, parse: Callable[[bytes], T]) -> T:
        """Read and parse the body of a request that is not for the model."""
        with self._preparing(request) as preparation:
            return await self._bodies.take(preparation, parse)

    def close(self, reason: str) -> None:
        """Fail every open request with a 503."""
        for request in self._preparations | {answer.generation for answer in self._open_answers}:
            request.fail(ApiError(503, reason))
        self._grammars.close()

    def _supersede(self) -> None:
        for answer in self._open_answers:
            answer.generation.supersede()

    def _admit(self, request: Request) -> ServedModel:
        model = self._service.ready_model()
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
            while True:
                model = self._service.loaded_model()
                with self._preparing(request) as preparation:
                    spec, formatter = await prepare(model, preparation)
                if model is self._service.loaded_model():  # Otherwise an update has changed it meanwhile.
                    break
            reply = reply_of(request.scope)
            reply.reply_id = formatter.id
            if reply.timeline:
                reply.timeline.model = model.name
            return Generation(self._service.journals, spec, model, reply, was_accepted=was_accepted), formatter

        self._admit(request)
        generation, formatter = await begin(was_accepted=False)
        return AnswerResponse(Answering(generation, formatter, begin, request.scope["state"]), self._open_answers)

    async def _read_chat(
        self, dialect: type[ChatExchange], model: ServedModel, preparation: Preparation
    ) -> tuple[RequestSpec, Formatter]:
        (exchange, chat), lifted = await self._bodies.take_chat(preparation, partial(dialect.read, model))
        reply = reply_of(preparation.request.scope)
        exchange.log_omissions(reply.request_id)

        async def check(prompt: Prompt) -> None:
            await self._check(preparation, chat_spec(model, chat, prompt))

        with exchange.in_own_terms():
            spec = chat_spec(model, chat, await with_images(model, chat, lifted, reply.tenant, check))
            if not chat.images:  # With images, `check` has run before they were decoded.
                await self._check(preparation, spec)
        return spec, exchange.formatter(model, spec)

    async def _read_completion(self, model: ServedModel, preparation: Preparation) -> tuple[RequestSpec, Formatter]:
        exchange, spec = await self._bodies.take(preparation, partial(TextCompletion.read, model))
        with exchange.in_own_terms():
            await self._check(preparation, spec)
        return spec, exchange.formatter(model, spec)

    async def _check(self, preparation: Preparation, spec: RequestSpec) -> None:
        """Claim the memory that the request will hold, and try its grammar. Raises `ApiError`."""
        preparation.claim.grow(held_bytes(spec))
        if spec.grammar:
            await self._grammars.check(spec.grammar)
