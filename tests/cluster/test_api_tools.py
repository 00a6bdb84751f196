"""Structured output, tool calls and reasoning, through a whole cluster."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema
import openai
import pytest

from launcher.frontend.vocabulary import Vocabulary
from tests.chats import DIGIT, SCHEMAS, TAGGED_TEMPLATE, TOOLS, add_up, calls_of, json_schema, named, record
from tests.cluster.harness import DEADLINE_S, HTTP, TINY, Server, in_background
from tests.cluster.scripted import END

VOCABULARY = Vocabulary((TINY / "tokenizer.json").read_text(encoding="utf-8"))
HI = [{"role": "user", "content": "hi"}]
# The runner's logits are noise. These make it leave a thought out, and end once it may.
TERSE = {"logit_bias": {str(END): 100, str(VOCABULARY.id_of("<")): -100}, "temperature": 1, "max_tokens": 120}


@pytest.fixture(scope="module")
def server():
    runner = "tests.cluster.scripted:ScriptedRunner"
    with Server(runner=runner, chat_template=TAGGED_TEMPLATE, prefill=1, decode=1, min_remote_prefill_tokens=1) as each:
        yield each


def post(server, **fields):
    return HTTP.post(f"{server.url}/v1/chat/completions", json={"messages": HI, "seed": 1} | fields)


def reply(server, **fields):
    [choice] = post(server, **fields).raise_for_status().json()["choices"]
    return choice["message"], choice["finish_reason"]


def stream(server, **fields):
    lines = post(server, stream=True, **fields).raise_for_status().iter_lines()
    *events, last = [line[6:] for line in lines if line.startswith("data: ")]
    assert last == "[DONE]", last
    return [{"choices": json.loads(event)["choices"]} for event in events]


@contextmanager
def saying(server, text, **fields):
    prompt_len = post(server, max_tokens=1, **fields).json()["usage"]["prompt_tokens"]
    tokens = [*VOCABULARY.encode(text, add_special_tokens=False).ids, END]
    server.set("script", {"prompt_len": prompt_len, "tokens": tokens})
    yield
    server.set("script", None)


def test_a_model_thinks_and_calls_two_tools_unforced(server):
    text = '<think>\nRain?\n</think>\n\nWait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}'
    text += '\n</tool_call>\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    with saying(server, text, tools=TOOLS):
        message, reason = reply(server, tools=TOOLS)
        assert add_up(stream(server, tools=TOOLS)) == (message, reason)
        with client.chat.completions.stream(model="m", messages=HI, tools=TOOLS, seed=1) as events:
            gathered = events.get_final_completion().choices[0].message
    assert (message["reasoning_content"], message["content"], reason) == ("Rain?", "Wait.", "tool_calls")
    assert calls_of(message) == calls_of(gathered.model_dump()) == [("weather", '{"city": "Tromsø"}'), ("time", "{}")]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "sleet"} for call in gathered.tool_calls]
    again = client.chat.completions.create(
        model="m", messages=[*HI, gathered, *results], tools=TOOLS, max_tokens=1, extra_body={"return_token_ids": True}
    )
    prompt = b"".join(map(VOCABULARY.bytes_of, again.prompt_token_ids)).decode()
    assert '"arguments": {"city": "Tromsø"}' in prompt and prompt.count("sleet") == 2


def test_a_broken_call_comes_back_as_text(server):
    text = '<tool_call>\n{"name": "weather", "arguments": {"city": }\n</tool_call>'
    with saying(server, text, tools=TOOLS):
        message, reason = add_up(stream(server, tools=TOOLS))
    assert (message["content"], calls_of(message), reason) == (text, [], "stop")


@pytest.mark.parametrize("choice", ["required", named("weather")])
def test_noise_makes_a_valid_call_when_forced(server, choice):
    fields = TERSE | {"tools": TOOLS[:1], "tool_choice": choice, "chat_template_kwargs": {"lead": "</think>"}}
    message, reason = reply(server, **fields)
    [(name, arguments)] = calls_of(message)
    assert (name, message["content"], reason) == ("weather", None, "tool_calls")
    jsonschema.validate(json.loads(arguments), TOOLS[0]["function"]["parameters"])
    assert add_up(stream(server, **fields)) == (message, reason)


def test_every_answer_that_stops_fits_its_schema(server):
    def ask(case):
        return reply(server, response_format=json_schema(case[0]), seed=case[1], **TERSE)

    cases = [(schema, seed) for schema in SCHEMAS for seed in range(5)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(ask, cases))
    stopped = [(case[0], message) for case, (message, reason) in zip(cases, replies, strict=True) if reason == "stop"]
    for schema, message in stopped:
        jsonschema.validate(json.loads(message["content"]), schema, format_checker=jsonschema.FormatChecker())
    assert all(any(schema is each for each, _ in stopped) for schema in SCHEMAS)


def test_json_object_also_for_a_completion(server):
    closing = {str(VOCABULARY.id_of(letter)): 5 for letter in '"}'}
    body = {"prompt": "a", "response_format": {"type": "json_object"}, "max_tokens": 200, "logit_bias": closing}
    [choice] = HTTP.post(f"{server.url}/v1/completions", json=body | {"seed": 1, "ignore_eos": True}).json()["choices"]
    assert choice["finish_reason"] == "stop" and isinstance(json.loads(choice["text"]), dict)


def test_a_bad_schema_is_a_400_even_for_a_stream(server):
    response = post(server, stream=True, response_format=json_schema({"not": DIGIT}))
    assert response.status_code == 400 and 'Unimplemented keys: ["not"]' in response.json()["error"]["message"]


def test_a_constrained_stream_survives_its_workers_death_in_mid_object(server):
    schema = record(story={"type": "string", "minLength": 40, "maxLength": 60}, stars=DIGIT)
    fields = TERSE | {"response_format": json_schema(schema), "logprobs": True}
    twin = stream(server, **fields)
    with server.gate(post(server, max_tokens=1).json()["usage"]["prompt_tokens"] + 15) as wait_until_held:
        chunks = in_background(stream, server, **fields)
        assert wait_until_held() == server.child("decode-0.0")["pid"]
        server.kill("decode-0.0")
        assert chunks.result(DEADLINE_S) == twin
    message, reason = add_up(twin)
    jsonschema.validate(json.loads(message["content"]), schema)
    assert reason == "stop" and server.child("decode-0.0")["restarts"] == 1


def test_a_strict_call_under_auto_is_held_and_streamed_across_its_workers_death(server):
    schema = record(story={"type": "string", "minLength": 40, "maxLength": 60})
    fields = {"tools": [{"type": "function", "function": {"name": "tell", "parameters": schema, "strict": True}}]}
    fields["parallel_tool_calls"] = False
    begun = 'Wait.\n<tool_call>\n{"name": "tell", "arguments": {"'
    prompt_len = post(server, max_tokens=1, **fields).json()["usage"]["prompt_tokens"]
    in_arguments = prompt_len + len(VOCABULARY.encode(begun, add_special_tokens=False).ids) + 10
    with saying(server, begun + "wrong" * 60, **fields):
        twin = stream(server, **fields)
        with server.gate(in_arguments) as wait_until_held:
            chunks = in_background(stream, server, **fields)
            assert wait_until_held() == server.child("decode-0.0")["pid"]
            server.kill("decode-0.0")
            assert chunks.result(DEADLINE_S) == twin
    message, reason = add_up(twin)
    [(name, arguments)] = calls_of(message)
    assert (message["content"], name, reason) == ("Wait.", "tell", "tool_calls")
    jsonschema.validate(json.loads(arguments), schema)
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in twin) > 10


def test_the_older_functions_get_the_older_form_of_call(server):
    functions = [tool["function"] for tool in TOOLS]
    text = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    with saying(server, text, functions=functions):
        message, reason = reply(server, functions=functions)
        choices = [chunk["choices"][0] for chunk in stream(server, functions=functions)]
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert message == {"role": "assistant", "content": None, "refusal": None, "function_call": call}
    deltas = [choice["delta"]["function_call"] for choice in choices if "function_call" in choice["delta"]]
    assert {name: "".join(delta.get(name, "") for delta in deltas) for name in call} == call
    assert reason == choices[-1]["finish_reason"] == "function_call"
    forced, _ = reply(server, functions=functions, function_call={"name": "time"}, **TERSE)
    assert forced["function_call"] == {"name": "time", "arguments": "{}"}
    assert post(server, functions=functions, tools=TOOLS).json()["error"]["param"] == "functions"


def test_bad_words_that_leave_a_grammar_no_token_are_the_requests_fault(server):
    body = {"prompt": "hi", "guided_choice": ["a"], "bad_words": ["a"]}  # A chat here could begin with a thought.
    whole, streamed = (HTTP.post(f"{server.url}/v1/completions", json=body | {"stream": it}) for it in (False, True))
    error = whole.json()["error"]
    assert (whole.status_code, error["type"], error["code"]) == (400, "invalid_request_error", "no_token_allowed")
    assert "bad_words" in error["message"] and json.loads(streamed.text.rpartition("data: ")[2])["error"] == error
