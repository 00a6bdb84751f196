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
_RANKED = record(logprob=NUMBER, rank=or_null(COUNT), decoded_token=TEXT)
_OF_PROMPT = {
    "prompt_token_ids": array(COUNT),
    "prompt_logprobs": array(or_null({"type": "object", "additionalProperties": _RANKED})),
}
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
    {"reasoning": TEXT, "reasoning_content": TEXT, "tool_calls": _CALLS, "function_call": _FUNCTION},
    role={"const": "assistant"},
    content=or_null(TEXT),
    refusal={"type": "null"},
)
_DELTA = record(
    {
        "role": TEXT,
        "content": TEXT,
        "reasoning": TEXT,
        "reasoning_content": TEXT,
        "tool_calls": _CALL_DELTAS,
        "function_call": _FUNCTION_DELTA,
    }
)
_COMPLETION = _envelope("text_completion", {"text": TEXT}, _COMPLETION_LOGPROBS, _USAGE)
_COMPLETION["properties"]["choices"]["items"]["properties"] |= _OF_PROMPT

_ITEM = {"id": TEXT, "status": {"enum": ["in_progress", "completed", "incomplete"]}}
_CALL_ITEM = _ITEM | {"call_id": TEXT, "name": TEXT}
_TEXTS = array(record(type=TEXT, text=TEXT))
_OUTPUT_ITEM = {
    "anyOf": [
        record(**_ITEM, type={"const": "message"}, role={"const": "assistant"}, content=_TEXTS),
        record(**_ITEM, type={"const": "reasoning"}, content=_TEXTS, summary=_TEXTS),
        record({"namespace": TEXT}, **_CALL_ITEM, type={"const": "function_call"}, arguments=TEXT),
        record({"namespace": TEXT}, **_CALL_ITEM, type={"const": "custom_tool_call"}, input=TEXT),
    ]
}
_RESPONSE = record(
    id=TEXT,
    object={"const": "response"},
    created_at=COUNT,
    model=TEXT,
    status={"enum": ["in_progress", "completed", "incomplete", "failed"]},
    output=array(_OUTPUT_ITEM),
    error=or_null(record(code=TEXT, message=TEXT)),
    incomplete_details=or_null(record(reason=TEXT)),
    usage=or_null(
        record(
            input_tokens=COUNT,
            input_tokens_details=record(cached_tokens=COUNT),
            output_tokens=COUNT,
            output_tokens_details=record(reasoning_tokens=COUNT),
            total_tokens=COUNT,
        )
    ),
)

_BLOCK = {
    "anyOf": [
        record(type={"const": "text"}, text=TEXT),
        record(type={"const": "thinking"}, thinking=TEXT, signature=TEXT),
        record(type={"const": "tool_use"}, id=TEXT, name=TEXT, input=record()),
    ]
}
_ANTHROPIC_USAGE = record(input_tokens=COUNT, cache_read_input_tokens=COUNT, output_tokens=COUNT)
_ANTHROPIC_MESSAGE = record(
    id=TEXT,
    type={"const": "message"},
    role={"const": "assistant"},
    model=TEXT,
    content=array(_BLOCK),
    stop_reason={
        "enum": ["end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded", None]
    },
    stop_sequence=or_null(TEXT),
    usage=_ANTHROPIC_USAGE,
)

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
    "ChatCompletion": _envelope("chat.completion", {"message": _MESSAGE}, _CHAT_LOGPROBS, _USAGE | _OF_PROMPT),
    "ChatCompletionChunk": _envelope("chat.completion.chunk", {"delta": _DELTA}, _CHAT_LOGPROBS, _USAGE | _OF_PROMPT),
    "Completion": _COMPLETION,
    "Usage": record(
        prompt_tokens=COUNT,
        completion_tokens=COUNT,
        total_tokens=COUNT,
        prompt_tokens_details=record(cached_tokens=COUNT),
    ),
    "Response": _RESPONSE,
    "ResponseEvent": record(
        {"response": ref("Response"), "item": _OUTPUT_ITEM, "output_index": COUNT, "item_id": TEXT, "delta": TEXT},
        type=TEXT,
        sequence_number=COUNT,
    ),
    "AnthropicMessage": _ANTHROPIC_MESSAGE,
    "MessageEvent": record(
        {"message": ref("AnthropicMessage"), "index": COUNT, "content_block": _BLOCK, "usage": _ANTHROPIC_USAGE},
        type=TEXT,
    ),
    "AnthropicError": record(type={"const": "error"}, error=record(type=TEXT, message=TEXT)),
    "TokenCount": record(input_tokens=COUNT),
    "Tokens": record(count=COUNT, max_model_len=COUNT, tokens=array(COUNT), token_strs=or_null(array(TEXT))),
    "Detokenized": record(prompt=TEXT),
    "Model": record(id=TEXT, object={"const": "model"}, created=COUNT, owned_by=TEXT, max_model_len=COUNT),
    "Models": record(object={"const": "list"}, data=array(ref("Model"))),
    "Cluster": record(
        state=TEXT,
        model=TEXT,
        version=TEXT,
        weights=or_null(TEXT),
        restarts=COUNT,
        missing_replicas=COUNT,
        update=or_null(ref("Update")),
        drained=array(TEXT),
        autoscale=or_null(record(roles=record(), holding=or_null(TEXT), last_decision=or_null(record(reason=TEXT)))),
        dropped_frames=COUNT,
        dropped_log_lines=COUNT,
        launcher=record(pid=COUNT),
        controller=record(**_PROCESS, spare=or_null(record(pid=COUNT, state=TEXT))),
        front_ends=array(record(**_PROCESS)),
        cache_managers=array(record(**_PROCESS, **_CACHE)),
        workers=array(record(**_PROCESS, replica=TEXT, rank=COUNT, device=TEXT, **_WORK)),
        tenants=array(record(name=TEXT, running=COUNT, waiting=COUNT, refused=COUNT, completion_tokens=COUNT)),
    ),
    "Update": record(id=COUNT, model=TEXT, state=TEXT, replaced=COUNT, replicas=COUNT, error=or_null(TEXT)),
    "History": record(points=array(record(time=NUMBER))),
    "Logs": record(lines=array(record()), cursor=COUNT),
    "Error": record(error=record(message=TEXT, type=TEXT, param=or_null(TEXT), code=or_null(TEXT))),
}
