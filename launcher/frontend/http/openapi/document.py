"""Each route's entry. The schemas of requests come from the classes that check them."""

from dataclasses import dataclass

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ipc.version import VERSION
from launcher.frontend.dialects.anthropic.schema import CountTokensBody, MessagesBody
from launcher.frontend.dialects.completions.schema import ChatBody, CompletionBody
from launcher.frontend.dialects.parsing import IGNORED, NEUTRAL
from launcher.frontend.dialects.responses.schema import ResponsesBody
from launcher.frontend.dialects.tokenizer import DetokenizeBody, TokenizeBody
from launcher.frontend.fields import Json
from launcher.frontend.http.control import DrainBody, RestartBody, ScaleBody, UpdateBody
from launcher.frontend.http.openapi.replies import REPLIES, TEXT, or_null, record, ref
from launcher.frontend.http.views import HistoryQuery, LogsQuery
from launcher.frontend.model import ServedModel

_ERRORS = {
    400: "A field is malformed or unsupported, or does not suit this model or cluster.",
    401: "The key is missing or wrong.",
    403: "This client may not control the cluster.",
    404: "There is no such model or file.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    429: "A queue is full.",
    500: "The request failed in a worker or in the server.",
    503: "The cluster is starting or stopping, or cannot serve.",
}
_OPEN_ENDED = (ResponsesBody, MessagesBody, CountTokensBody)  # They ignore the fields that they do not know.
_USE, _CONTROL, _BODY = (401,), (401, 403), (400, 408, 413, 429, 503)
_ASKING = (*_USE, *_BODY, 404)


@dataclass(frozen=True)
class _Entry:
    summary: str
    content: dict[str, Json]  # of a 200, by media type
    errors: tuple[int, ...] = ()
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None


def _json(name: str | None = None) -> dict[str, Json]:
    return {"application/json": {"schema": ref(name) if name else record()}}


def _text(*kinds: str) -> dict[str, Json]:
    return {kind: {"schema": TEXT} for kind in kinds}


def _answer(summary: str, body: type[BaseModel], whole: str, chunk: str, last: str = "[DONE], or an Error") -> _Entry:
    data = {**TEXT, "description": f"A {chunk} as JSON. The last is {last}."}
    content = _json(whole) | {"text/event-stream": {"schema": record({"event": TEXT, "data": data})}}
    return _Entry(summary, content, (*_ASKING, 500), body)


_ENTRIES = {
    "POST /v1/chat/completions": _answer("Answer a chat", ChatBody, "ChatCompletion", "ChatCompletionChunk"),
    "POST /v1/completions": _answer("Continue a prompt", CompletionBody, "Completion", "Completion"),
    "POST /v1/responses": _answer(
        "Answer in the Responses API",
        ResponsesBody,
        "Response",
        "ResponseEvent",
        "response.completed, response.incomplete or response.failed",
    ),
    "POST /v1/messages": _answer(
        "Answer in Anthropic's API", MessagesBody, "AnthropicMessage", "MessageEvent", "message_stop or error"
    ),
    "POST /v1/messages/count_tokens": _Entry("Count a prompt", _json("TokenCount"), _ASKING, CountTokensBody),
    "POST /tokenize": _Entry("The tokens of a text or a chat", _json("Tokens"), _ASKING, TokenizeBody),
    "POST /detokenize": _Entry("The text of some tokens", _json("Detokenized"), _ASKING, DetokenizeBody),
    "GET /v1/models": _Entry("List the served model, under each of its names", _json("Models"), (*_USE, 503)),
    "GET /v1/models/{name}": _Entry("Describe the served model", _json("Model"), (*_USE, 404, 503)),
    "GET /ping": _Entry("Liveness", _json()),
    "GET /health": _Entry("Readiness", _json(), (503,)),
    "GET /v1/cluster": _Entry("The state of the processes and pools", _json("Cluster"), _USE),
    "GET /v1/cluster/history": _Entry("Recent load", _json("History"), (*_USE, 400), query=HistoryQuery),
    "GET /v1/cluster/logs": _Entry("Recent lines of the log", _json("Logs"), (*_CONTROL, 400), query=LogsQuery),
    "POST /v1/cluster/stop": _Entry("Drain and stop", _json(), _CONTROL),
    "POST /v1/cluster/restart": _Entry("Replace replicas", _json("Cluster"), _CONTROL + _BODY, RestartBody),
    "POST /v1/cluster/scale": _Entry("Change the number of replicas", _json("Cluster"), _CONTROL + _BODY, ScaleBody),
    "POST /v1/cluster/drain": _Entry("Take devices out of use", _json("Cluster"), _CONTROL + _BODY, DrainBody),
    "POST /v1/cluster/undrain": _Entry("Use drained devices again", _json("Cluster"), _CONTROL + _BODY, DrainBody),
    "POST /v1/cluster/update": _Entry("Begin an update", _json("Update"), _CONTROL + _BODY, UpdateBody),
    "GET /metrics": _Entry("Metrics for Prometheus", _text("text/plain"), _USE),
    "GET /": _Entry("The dashboard", _text("text/html")),
    "GET /static/{name}": _Entry(
        "A file of the dashboard", _text("text/html", "text/css", "text/javascript", "image/svg+xml"), (404,)
    ),
    "GET /openapi.json": _Entry("This document", _json(), (*_USE, 503)),
}


def describe_api(model: ServedModel) -> Json:
    paths: dict[str, Json] = {}
    for route, entry in _ENTRIES.items():
        method, path = route.split()
        paths.setdefault(path, {})[method.lower()] = _operation(path, entry)
    paths["/v1/models/{name}"]["get"]["parameters"][0]["example"] = model.name
    return {
        "openapi": "3.1.0",
        "info": {"title": "Paddock", "version": VERSION},
        "paths": paths,
        "components": {
            "schemas": _request_schemas(model) | REPLIES,
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _operation(path: str, entry: _Entry) -> Json:
    responses = {"200": {"description": "Done.", "content": entry.content}}
    error = _json("AnthropicError" if path.startswith("/v1/messages") else "Error")
    responses |= {str(status): {"description": _ERRORS[status], "content": error} for status in entry.errors}
    parameters = [{"name": "name", "in": "path", "required": True, "schema": TEXT}] if "{name}" in path else []
    for name, schema in entry.query.model_json_schema()["properties"].items() if entry.query else ():
        parameters.append({"name": name, "in": "query", "allowEmptyValue": True, "schema": schema})
    operation: Json = {"summary": entry.summary, "parameters": parameters, "responses": responses}
    if 401 in entry.errors:
        operation["security"] = [{"key": []}, {"header": []}, {}]  # Whether a key is needed depends on the flags.
    if entry.body:
        operation["requestBody"] = {"required": entry.body is not RestartBody, "content": _json(entry.body.__name__)}
    return operation


def _request_schemas(model: ServedModel) -> dict[str, Json]:
    """pydantic's schemas, with the rules that `JsonObject` and `parse` add."""
    bodies = [entry.body for entry in _ENTRIES.values() if entry.body]
    _, found = models_json_schema([(body, "validation") for body in bodies], ref_template=ref("{model}")["$ref"])
    schemas: dict[str, Json] = found["$defs"]
    for kind in (body for body in bodies if "model" in body.model_fields):
        schemas[kind.__name__]["properties"]["model"] = {"enum": [*model.names, ""], "default": model.name}
    for schema in schemas.values():
        for name, field in schema["properties"].items():
            if name not in schema.get("required", []) and {"type": "null"} not in field.get("anyOf", []):
                schema["properties"][name] = or_null(field)
    idle: Json = {name: {"description": "Ignored."} for name in sorted(IGNORED)}
    idle |= {name: {"description": "Not supported.", "enum": [*values, None]} for name, values in NEUTRAL.items()}
    for body in (body for body in bodies if body not in _OPEN_ENDED):
        schema = schemas[body.__name__]
        schema["properties"] |= {name: field for name, field in idle.items() if name not in schema["properties"]}
        schema["additionalProperties"] = {"type": "null"}
    return schemas
