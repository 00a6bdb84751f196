"""What a path says of its dialect, even where Paddock has no such route."""

from launcher.frontend.dialects.anthropic.formatter import anthropic_error
from launcher.frontend.dialects.exchange import openai_error
from launcher.frontend.errors import ApiError
from launcher.frontend.fields import Json

_TEXT_ONLY = "it serves only models that write text"
_BATCHES = "run a file of requests with `paddock run-batch`"
# Routes of OpenAI, Anthropic, vLLM and FastDeploy, each with those below it, and why Paddock has none.
_LACKING = {
    **dict.fromkeys(("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/v1/reward"), _TEXT_ONLY),
    **dict.fromkeys(("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank", "/v1/moderations"), _TEXT_ONLY),
    **dict.fromkeys(("/v1/audio", "/v1/images", "/v1/videos", "/v1/realtime"), _TEXT_ONLY),
    **dict.fromkeys(("/v1/batches", "/v1/messages/batches"), _BATCHES),
    **dict.fromkeys(("/v1/files", "/v1/uploads"), f"it stores no files, so put content in the request, or {_BATCHES}"),
    **dict.fromkeys(
        ("/v1/responses", "/v1/conversations", "/v1/assistants", "/v1/threads", "/v1/vector_stores"),
        "it stores no responses or conversations, so send the whole history to POST /v1/responses",
    ),
    **dict.fromkeys(
        ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/v1/fine_tuning"),
        "it has no adapters, so merge yours into the model and serve that",
    ),
    "/v1/complete": "use POST /v1/messages",
    "/generate": "use POST /v1/completions",
    "/invocations": "use POST /v1/chat/completions or POST /v1/completions",
    "/version": "GET /v1/cluster has the version",
    "/load": "GET /v1/cluster and GET /metrics have the load",
}


def is_under(path: str, route: str) -> bool:
    return path == route or path.startswith(f"{route}/")


def error_body(path: str, error: ApiError) -> Json:
    return anthropic_error(error) if is_under(path, "/v1/messages") else openai_error(error)


def why_lacking(path: str) -> str | None:
    """Why Paddock has no such route, if the path is a known route of another server."""
    return next((why for route, why in _LACKING.items() if is_under(path.rstrip("/"), route)), None)
