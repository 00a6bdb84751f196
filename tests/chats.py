"""Templates, tools and schemas for the tests of tool calls and structured output."""

import json

from launcher.frontend import chat
from launcher.frontend.dialects.completions.exchanges import ChatCompletion, TextCompletion
from launcher.frontend.prompt.media.prompt import Prompt

TAGGED_TEMPLATE = """\
{% if tools %}<|start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|end|>{% endif %}
{% for m in messages %}<|start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{% endfor %}<|start|>assistant
{{ lead }}"""

BARE_TEMPLATE = """\
{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}
{% if 'tool_calls' in m %}{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}<|end|>{% endfor %}<|start|>assistant
"""


def chat_spec(model, data, dialect=ChatCompletion):
    """The spec of a chat without images."""
    exchange, written = dialect.read(model, data)
    with exchange.in_own_terms():
        return chat.chat_spec(model, written, Prompt(written.tokens))


def completion_spec(model, data):
    return TextCompletion.read(model, data)[1]


def prompt_of(model, **fields):
    tokens = chat_spec(model, json.dumps(fields).encode()).jobs[0].prompt
    return b"".join(map(model.vocabulary.bytes_of, tokens)).decode()


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name} | ({"parameters": parameters} if parameters else {})}


def named(name):
    return {"type": "function", "function": {"name": name}}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}


WORD = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TOOLS = [tool("weather", record(city=WORD)), tool("time")]
SCHEMAS = [
    record(name=WORD, age=DIGIT),
    record(**{"né": WORD, 'a "b"\\': {"type": "boolean"}, "马": {"type": "null"}}),
    record(a=record(b=record(c=DIGIT))),
    record(id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(x={"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25}),
    record(step={"type": "integer", "multipleOf": 5, "minimum": -20, "maximum": 100}),
    record(maybe={"type": ["string", "null"], "maxLength": 3}),
    record(code={"type": "string", "minLength": 3, "maxLength": 3}),
    {"type": "object", "properties": {"a": DIGIT, "b": WORD}, "required": ["b"], "additionalProperties": False},
    {"type": "object", "patternProperties": {"^[ab]$": DIGIT}, "additionalProperties": False},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    {"type": "array", "items": record(ok={"type": "boolean"}), "maxItems": 2},
    {"enum": ["red", "</think>", 3, None, {"a": [1]}]},
    {"const": {"text": "line\nbreak <tool_call> 🐎"}},
    {"anyOf": [DIGIT, record(error=WORD)]},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 7}]},
    {"$defs": {"node": record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})}, "$ref": "#/$defs/node"},
    {"type": "string", "format": "ipv4"},
    {"type": "boolean"},
]


def add_up(chunks, forced=False):
    """A stream's only choice, as the message and finish reason of an unstreamed reply. Checks each delta's form."""
    message, reasons = {"role": "assistant", "content": "", "refusal": None}, []
    for chunk in chunks:
        [choice] = chunk["choices"]
        reasons.append(choice["finish_reason"])
        for name in ("content", "reasoning", "reasoning_content"):
            if name in choice["delta"]:
                message[name] = message.get(name, "") + choice["delta"][name]
        for call in choice["delta"].get("tool_calls", []):
            calls, index = message.setdefault("tool_calls", []), call.pop("index")
            if index == len(calls):
                assert call.keys() == {"id", "type", "function"} and call["function"]["arguments"] == ""
                calls.append(call)
            else:
                assert index == len(calls) - 1 and call.keys() == {"function"} and len(call["function"]) == 1
                calls[index]["function"]["arguments"] += call["function"]["arguments"]
    assert not any(reasons[:-1])
    if forced or "tool_calls" in message:
        message["content"] = message["content"] or None
    return message, reasons[-1]


def calls_of(message):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
