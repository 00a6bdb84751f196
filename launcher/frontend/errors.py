"""Why a request is refused or fails. Each dialect writes these in a form of its own."""

import re
from collections.abc import Mapping

_QUOTED_CHARACTERS = 100
_QUOTED_NAME = re.compile(r"(?<=')[\w\[\]]+(?=')")


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def rename(self, names: Mapping[str, str]) -> None:
        """Give other names to the field that it blames, and to those that its message quotes."""
        self.args = (_QUOTED_NAME.sub(lambda found: names.get(found[0], found[0]), str(self)),)
        if self.param:
            self.param = names.get(self.param, self.param)


class ContextOverflow(ApiError):
    """Clients recognise this error by its wording: LiteLLM by the first words, and LangChain by the code at the end."""

    def __init__(self, max_model_len: int, param: str, prompt_tokens: int, demand: str) -> None:
        code = "context_length_exceeded"
        message = f"This model's maximum context length is {max_model_len} tokens. However, {demand} ({code})."
        super().__init__(400, message, param=param, code=code)
        self.max_model_len = max_model_len
        self.prompt_tokens = prompt_tokens  # or a lower bound, for a prompt that is far too long


def unavailable(reason: str) -> ApiError:
    return ApiError(503, reason, code="unavailable")


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, f"Invalid '{param}': {problem}.", param=param, code=code)


def printable(text: str, limit: int = _QUOTED_CHARACTERS) -> str:
    """A client's text, made short and safe to repeat in a message."""
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text[:limit])
    return escaped + "..." if len(text) > limit else escaped


def drop_frames(error: BaseException | None) -> None:
    """Drop an error's traceback, to free the locals of the calls that it ended.

    The error is often one of those locals. That makes a cycle, which would hold a request's body until a collection.
    """
    while error:
        cause = error.__cause__ or error.__context__
        error.__traceback__ = error.__cause__ = error.__context__ = None
        error = cause
