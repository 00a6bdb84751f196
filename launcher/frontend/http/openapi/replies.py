"""JSON schemas of what the routes send. Tests check real replies against them."""

from launcher.frontend.fields import Json

TEXT: Json = {"type": "string"}
COUNT: Json = {"type": "integer", "minimum": 0}
NUMBER: Json = {"type": "number"}


def ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def or_null(schema: Json) -> Json:
    return {"anyOf": [schema, {"type": "null"}]}


def array(items: Json) -> Json:
    return {"type": "array", "items": items}


def record(optional: Json | None = None, /, **required: Json) -> Json:
    """An object with at least these fields."""
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def _envelope(kind: str, content: Json, logprobs: Json, optional: Json) -> Json:
    reasons = {"enum": ["stop", "length", "tool_calls", "function_call", None]}
    choice = record(_TOKEN_IDS, index=COUNT, **content, logprobs=or_null(logprobs), finish_reason=reasons)
    head = {"id": TEXT, "object": {"const": kind}, "created": COUNT, "model": TEXT, "system_fingerprint": TEXT}
    return record(optional, **head, choices=array(choice))


_TOKEN_IDS = {"token_ids": array(COUNT)}
_PROMPT_IDS = {"prompt_token_ids": array(COUNT)}
_USAGE = {"usage": or_null(ref("Usage"))}
_SCORED = {"token": TEXT, "logprob": NUMBER, "bytes": array(COUNT)}
_CHAT_LOGPROBS = record(content=array(record(**_SCORED, top_logprobs=array(record(**_SCORED)))))
_COMPLETION_LOGPROBS = record(
    tokens=array(TEXT),
    token_logprobs=array(or_null(NUMBER)),
    top_logprobs=array(or_null({"type": "object", "additionalProperties": NUMBER})),
    text_offset=array(COUNT),
)
_CALL = {"id": TEXT, "type": {"enum": ["function", "custom"]}}
_FUNCTION, _FUNCTION_DELTA = record(name=TEXT, arguments=TEXT), record({"name": TEXT}, arguments=TEXT)
_CALLS = array(record({"function": _FUNCTION, "custom": record(name=TEXT, input=TEXT)}, **_CALL))
_CALL_DELTAS = array(
    record(_CALL | {"function": _FUNCTION_DELTA, "custom": record({"name": TEXT}, input=TEXT)}, index=COUNT)
)
_MESSAGE = record(
    {"reasoning_content": TEXT, "tool_calls": _CALLS, "function_call": _FUNCTION},
    role={"const": "assistant"},
    content=or_null(TEXT),
    refusal={"type": "null"},
)
_DELTA = record(
    {
        "role": TEXT,
        "content": TEXT,
        "reasoning_content": TEXT,
        "tool_calls": _CALL_DELTAS,
        "function_call": _FUNCTION_DELTA,
    }
)
_COMPLETION = _envelope("text_completion", {"text": TEXT}, _COMPLETION_LOGPROBS, _USAGE)
_COMPLETION["properties"]["choices"]["items"]["properties"] |= _PROMPT_IDS

_PROCESS = {"name": TEXT, "role": TEXT, "node": TEXT, "pid": or_null(COUNT), "state": TEXT, "restarts": COUNT}
_POOL = record(
    tier=TEXT, replica=or_null(TEXT), device=TEXT, blocks=COUNT, bytes=COUNT, used_blocks=COUNT, cached_blocks=COUNT
)
_CACHE = {
    "pools": array(_POOL),
    "store": or_null(record(backend=TEXT, state=TEXT)),
    "blocked_links": array(TEXT),
    "stuck_copies": COUNT,
}
_WORK = {"running": COUNT, "computed_prompt_tokens": COUNT, "generated_tokens": COUNT}

REPLIES: dict[str, Json] = {
    "ChatCompletion": _envelope("chat.completion", {"message": _MESSAGE}, _CHAT_LOGPROBS, _USAGE | _PROMPT_IDS),
    "ChatCompletionChunk": _envelope("chat.completion.chunk", {"delta": _DELTA}, _CHAT_LOGPROBS, _USAGE | _PROMPT_IDS),
    "Completion": _COMPLETION,
    "Usage": record(
        prompt_tokens=COUNT,
        completion_tokens=COUNT,
        total_tokens=COUNT,
        prompt_tokens_details=record(cached_tokens=COUNT),
    ),
    "Model": record(id=TEXT, object={"const": "model"}, created=COUNT, owned_by=TEXT, max_model_len=COUNT),
    "Models": record(object={"const": "list"}, data=array(ref("Model"))),
    "Cluster": record(
        state=TEXT,
        model=TEXT,
        version=TEXT,
        weights=or_null(TEXT),
        restarts=COUNT,
        missing_replicas=COUNT,
        dropped_frames=COUNT,
        dropped_log_lines=COUNT,
        launcher=record(pid=COUNT),
        cache_managers=array(record(**_PROCESS, **_CACHE)),
        workers=array(record(**_PROCESS, replica=TEXT, rank=COUNT, device=TEXT, **_WORK)),
    ),
    "History": record(points=array(record(time=NUMBER))),
    "Logs": record(lines=array(record()), cursor=COUNT),
    "Error": record(error=record(message=TEXT, type=TEXT, param=or_null(TEXT), code=or_null(TEXT))),
}
