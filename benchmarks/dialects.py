"""One question in any of the three dialects, streamed or not, for chaos_everything.py."""

import json
from dataclasses import dataclass, field

_INSTRUCTIONS = "Do as you are asked."  # Without any, some templates add their own, which hold the day's date.


@dataclass
class Answer:
    """What must not differ between two answers to one question. Only chat completions give the last two."""

    text: str = ""
    tokens: int | None = None
    ending: str | None = None
    logprobs: list[float] = field(default_factory=list)
    fingerprint: str | None = None


def _read_chat(answer, event):
    answer.fingerprint = event["system_fingerprint"]
    if event.get("usage"):
        answer.tokens = event["usage"]["completion_tokens"]
    for choice in event["choices"]:
        answer.text += (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        answer.logprobs += [each["logprob"] for each in (choice.get("logprobs") or {}).get("content") or []]
        answer.ending = choice["finish_reason"]


def _read_responses(answer, event):
    match event.get("type"):
        case "response.output_text.delta":
            answer.text += event["delta"]
        case "response.completed" | "response.incomplete":
            answer.tokens, answer.ending = event["response"]["usage"]["output_tokens"], event["response"]["status"]
        case "response.failed":
            raise RuntimeError(event["response"]["error"])
        case None:  # a whole reply
            answer.text = "".join(part["text"] for item in event["output"] for part in item["content"])
            answer.tokens, answer.ending = event["usage"]["output_tokens"], event["status"]


def _read_messages(answer, event):
    match event["type"]:
        case "content_block_delta":
            answer.text += event["delta"].get("text", "")
        case "message_delta":
            answer.tokens, answer.ending = event["usage"]["output_tokens"], event["delta"]["stop_reason"]
        case "message":  # a whole reply
            answer.text = "".join(block.get("text", "") for block in event["content"])
            answer.tokens, answer.ending = event["usage"]["output_tokens"], event["stop_reason"]


DIALECTS = {
    "chat": ("/v1/chat/completions", _read_chat),
    "responses": ("/v1/responses", _read_responses),
    "messages": ("/v1/messages", _read_messages),
}


def ask(server, dialect, question, tokens, fields, key):
    """Raises unless all of the `tokens` come."""
    (path, read), answer = DIALECTS[dialect], Answer()
    body = {"model": "peer", "ignore_eos": True} | fields
    messages = [{"role": "system", "content": _INSTRUCTIONS}, {"role": "user", "content": question}]
    if dialect == "responses":
        body |= {"input": messages, "max_output_tokens": tokens}
    else:
        body |= {"messages": messages, "max_tokens": tokens}
    if dialect == "chat":
        body |= {"logprobs": True, "stream_options": {"include_usage": True} if fields["stream"] else None}
    with server.request(path, body, key) as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {response.read().decode()}")
        if fields["stream"]:
            events = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
        else:
            events = [json.load(response)]
        for event in events:
            if event.get("error"):
                raise RuntimeError(event["error"])
            read(answer, event)
    if answer.tokens != tokens:
        raise RuntimeError(f"the answer ended with a count of {answer.tokens} tokens, not {tokens}")
    return answer
