"""Errors in OpenAI's shape."""

from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_QUOTED_CHARACTERS = 100


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, f"Invalid '{param}': {problem}.", param=param, code=code)


def too_long(max_model_len: int, param: str, demand: str) -> ApiError:
    """Clients know this error by its words: LiteLLM by the first ones, and LangChain by the last."""
    code = "context_length_exceeded"
    message = f"This model's maximum context length is {max_model_len} tokens. However, {demand} ({code})."
    return ApiError(400, message, param=param, code=code)


def printable(text: str, limit: int = _QUOTED_CHARACTERS) -> str:
    """A client's text, made short and safe to repeat in a message."""
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text[:limit])
    return escaped + "..." if len(text) > limit else escaped


def drop_frames(error: BaseException | None) -> None:
    """Free the locals of the calls that an error ended. It is often among them, in a cycle that could last for long."""
    while error:
        cause = error.__cause__ or error.__context__
        error.__traceback__ = error.__cause__ = error.__context__ = None
        error = cause
