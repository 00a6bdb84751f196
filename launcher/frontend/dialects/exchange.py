"""What each dialect provides: an `Exchange` reads a request, and its `Formatter` writes the reply."""

import hashlib
import json
import logging
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from typing_extensions import Self

from launcher.frontend.chat import Chat, write_chat
from launcher.frontend.counting import write_unanswered
from launcher.frontend.errors import ApiError, printable
from launcher.frontend.fields import Json
from launcher.frontend.model import ServedModel
from launcher.frontend.reply.choice import Delta, Usage
from launcher.frontend.request import Continuation, Conversation
from launcher.frontend.spec import RequestSpec

log = logging.getLogger(__name__)

_LOGGED_NAMES = 1024
_OPENAI_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

# ASCII only: some clients split a stream into lines at U+2028 and U+0085 too.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False, default=list).encode


def openai_error(error: ApiError) -> Json:
    """The form of errors on every route whose dialect has none of its own."""
    kind = "server_error" if error.status >= 500 else _OPENAI_ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def call_digest(spec: RequestSpec, choice: int, call: int) -> str:
    """For a call's id. Like the rest of an answer, it depends only on the prompt and the seed."""
    job = spec.jobs[choice]
    return hashlib.sha256(array("Q", [job.sampling.seed, choice, call, *job.prompt])).hexdigest()[:24]


class StreamedRefusal(ApiError):
    """An error that its client expects as the events of a stream."""

    def __init__(self, error: ApiError, events: str) -> None:
        super().__init__(error.status, str(error), param=error.param, code=error.code)
        self.events = events


class Formatter(ABC):
    """One reply's JSON: `whole`, or else the server-sent events of `opening`, `events` and `ending` or `failure`."""

    id: str

    @abstractmethod
    def whole(self, deltas: Iterable[Delta], usage: Usage) -> Iterator[str]:
        """A reply that is not streamed, in fragments. Each delta is a whole choice."""

    @abstractmethod
    def opening(self, usage: Usage) -> str:
        """What goes before the first delta's events. By then the prompt's usage is known."""

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[str]:
        """In fragments. It is called for each token, so it must be quick."""

    @abstractmethod
    def keep_alive(self) -> str:
        """An event that keeps a silent stream open. It may come before the opening."""

    @abstractmethod
    def ending(self, usage: Usage) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """In place of the ending. There may have been no opening."""


class Exchange(ABC):
    """One request in a dialect."""

    left_out: Sequence[str] = ()  # the types of the hosted tools, and of their history items, that were left out
    unknown: Sequence[str] = ()  # the unknown fields that were ignored, in a dialect that does not refuse them

    @abstractmethod
    def __init__(self, data: bytes) -> None:
        """Read the body. Raises `ApiError`."""

    @abstractmethod
    def field_names(self) -> Mapping[str, str]:
        """The caller's name for each attribute of the neutral request, where the two differ."""

    def log_omissions(self, request_id: str) -> None:
        for level, why, names in (
            (logging.INFO, "left out, since Paddock runs no hosted tools", self.left_out),
            (logging.DEBUG, "ignored, since Paddock has no such field", self.unknown),
        ):
            if names:
                listed = printable(", ".join(dict.fromkeys(names[:_LOGGED_NAMES])), 500)
                log.log(level, "%s: %s", why, listed, extra={"request": request_id})

    def refusal(self, error: ApiError) -> ApiError:
        """An error from below the dialects, as this caller is to get it."""
        error.rename(self.field_names())
        return error

    @contextmanager
    def in_own_terms(self) -> Iterator[None]:
        """Rewrites an `ApiError` from the body of the `with` as `refusal` does."""
        try:
            yield
        except ApiError as error:
            raise self.refusal(error) from None


class ChatExchange(Exchange):
    conversation: Conversation

    @classmethod
    def read(cls, model: ServedModel, data: bytes) -> tuple[Self, Chat]:
        exchange = cls(data)
        with exchange.in_own_terms():
            return exchange, write_chat(model, exchange.conversation)

    def field_names(self) -> Mapping[str, str]:
        return _origins(self.conversation)

    @abstractmethod
    def formatter(self, model: ServedModel, spec: RequestSpec) -> Formatter: ...


class CountExchange(Exchange):
    """It asks for a prompt's tokens, and for no answer."""

    request: Conversation | Continuation

    @classmethod
    def read(cls, model: ServedModel, data: bytes) -> tuple[Self, Chat | list[int]]:
        exchange = cls(data)
        with exchange.in_own_terms():
            return exchange, write_unanswered(model, exchange.request)

    def field_names(self) -> Mapping[str, str]:
        return _origins(self.request) if isinstance(self.request, Conversation) else {}

    @abstractmethod
    def reply(self, model: ServedModel, tokens: list[int]) -> Json: ...


def _origins(conversation: Conversation) -> dict[str, str]:
    return {f"messages[{index}]": message.origin for index, message in enumerate(conversation.messages)}
