"""The Responses and Messages APIs beside chat completions, and vLLM's fields and routes, through a whole cluster."""

import json
import re
from functools import partial
from itertools import pairwise

import anthropic
import jsonschema
import openai
import pytest

from tests.chats import DIGIT, TAGGED_TEMPLATE, WORD, record
from tests.cluster.conversations import CONVERSING_RUNNER, DIALECTS, VOCABULARY, Chat, Messages, Responses, answering
from tests.cluster.harness import DEADLINE_S, HTTP, Server, in_background, prompt, wait_for
from tests.cluster.scripted import END

BLOCK_SIZE, CONTEXT, PAGE = 16, 1024, "https://app.example"
HI = [{"role": "user", "content": "hi"}]
FUNCTIONS = [
    {"name": "weather", "description": "By city.", "parameters": record(city=WORD)},
    {"name": "time", "parameters": record()},
]
CALLING = '<think>Rain?</think>Wait.<tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call>'
CALLING += '<tool_call>{"name": "time", "arguments": {}}</tool_call>'
BODIES = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 300},
    "/v1/responses": {"input": "hi", "max_output_tokens": 300},
    "/v1/messages": {"messages": HI, "max_tokens": 300},
}


@pytest.fixture(scope="module")
def server():
    settings = {"chat_template": TAGGED_TEMPLATE, "block_size": BLOCK_SIZE, "max_model_len": CONTEXT}
    with Server(runner=CONVERSING_RUNNER, allowed_origins=PAGE, **settings) as each:
        yield each


def post(server, path, **fields):
    return HTTP.post(server.url + path, json=BODIES.get(path, {}) | fields)


def events_of(response):
    """Each event's name must be its type."""
    pairs = re.findall(r"event: (.*)\ndata: (.*)\n\n", response.raise_for_status().text)
    events = [json.loads(data) for _, data in pairs]
    assert [name for name, _ in pairs] == [event["type"] for event in events]
    return events


def open_choices(server):
    requests = server.status()["requests"]
    return requests["running"] + requests["waiting"]


def across_a_kill(server, position, asks, n=1):
    """What each of `asks` gives when all are under way, and their worker dies at this position of the first."""
    name = server.status()["workers"][0]["name"]
    restarts = server.child(name)["restarts"]
    server.wait_idle()
    with server.gate(position) as wait_until_held:
        futures = [in_background(ask) for ask in asks]
        wait_until_held()
        wait_for(lambda: open_choices(server) == n * len(asks), "every request to arrive")
        server.kill(name)
        answers = [future.result(DEADLINE_S) for future in futures]
    server.wait_restarts(name, restarts + 1)
    return answers


# Conversations


def test_a_tool_loop_is_the_same_in_every_dialect_and_finds_its_history_in_the_cache(server):
    loops = []
    with answering(server, CALLING, "<think>Cold.</think>Sleet at noon.", "Bye."):
        for dialect, stream in [(dialect, stream) for dialect in DIALECTS for stream in (False, True)]:
            salt = f"{dialect.__name__} {stream}"
            talk = dialect(server.url, stream=stream, system="Be brief.", functions=FUNCTIONS, cache_salt=salt)
            calling = talk.say("Weather?")
            loops.append(turns := [calling, talk.give(calling, "sleet", "noon"), talk.say("Thanks.")])
            assert calling.cached_tokens == 0 and len(set(calling.call_ids)) == 2
            for last, turn in pairwise(turns):
                assert turn.cached_tokens >= last.prompt_tokens + last.generated_tokens - BLOCK_SIZE, salt
    assert all(loop == loops[0] for loop in loops)
    assert [(turn.reasoning, turn.text, turn.calls) for turn in loops[0]] == [
        ("Rain?", "Wait.", [("weather", {"city": "Tromsø"}), ("time", {})]),
        ("Cold.", "Sleet at noon.", []),
        ("", "Bye.", []),
    ]


def test_a_seed_gives_the_same_tokens_in_every_dialect_and_across_a_kill(server):
    def ask(dialect, stream, seed=7):
        return dialect(server.url, stream=stream, system="Be brief.", max_tokens=60, seed=seed).say("hi")

    twin = ask(Chat, False)
    asks = [partial(ask, dialect, stream) for dialect in DIALECTS for stream in (False, True)]
    assert twin.generated_tokens == 60 and ask(Chat, False, seed=8) != twin
    assert across_a_kill(server, twin.prompt_tokens + 30, asks) == [twin] * len(asks)


def test_a_response_has_the_whole_stream_of_events_and_its_items_agree(server):
    tools = [{"type": "function", **each} for each in FUNCTIONS]
    with answering(server, CALLING):
        events = events_of(post(server, "/v1/responses", tools=tools, stream=True))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    part = r"content_part.added ({0}_text.delta )+{0}_text.done content_part.done"
    items = [part.format("reasoning"), part.format("output"), *[r"(function_call_arguments.delta )+\S+.done"] * 2]
    order = " ".join(f"output_item.added {item} output_item.done" for item in items)
    kinds = " ".join(event["type"].removeprefix("response.") for event in events)
    assert re.fullmatch(f"created (in_progress )+{order} completed", kinds)
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert all(event["item_id"] == output[event["output_index"]]["id"] for event in events if "item_id" in event)
    assert events[-1]["response"]["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


def test_a_namespace_is_flattened_and_a_hosted_tool_is_left_out_and_logged(server):
    tools = [{"type": "namespace", "name": "mcp__sky__", "tools": [{"type": "function", **FUNCTIONS[1]}]}]
    with answering(server, '<tool_call>{"name": "mcp__sky__time", "arguments": {}}</tool_call>'):
        [call] = post(server, "/v1/responses", tools=[*tools, {"type": "web_search"}]).json()["output"]
    assert (call["namespace"], call["name"], call["arguments"]) == ("mcp__sky__", "time", "{}")
    wait_for(lambda: "runs no hosted tools: web_search" in server.log, "the log to say so")


def test_a_field_that_is_not_known_is_ignored_and_logged(server):
    for path in ("/v1/responses", "/v1/messages"):
        request_id = post(server, path, brand_new={"a": 1}, user="u").raise_for_status().headers["x-request-id"]
        lines = HTTP.get(f"{server.url}/v1/cluster/logs", params={"request": request_id}).text
        assert 'no such field: brand_new"' in lines


def test_the_sdks_parse_answers_that_are_held_to_a_schema(server):
    bias = {str(END): 100, str(VOCABULARY.id_of("<")): -100}
    talk, schema = Chat(server.url, logit_bias=bias, seed=1), record(stars=DIGIT)
    form = {"type": "json_schema", "schema": schema}
    response = talk.openai.responses.create(**talk.fields, input="hi", text={"format": form | {"name": "a"}})
    message = talk.anthropic.messages.create(**talk.fields, messages=HI, max_tokens=99, output_config={"format": form})
    assert response.output_text == message.content[0].text
    jsonschema.validate(json.loads(response.output_text), schema)


def test_why_an_answer_ended(server):
    def stop(**fields):
        message = post(server, "/v1/messages", **fields).json()
        return message["content"][0]["text"], message["stop_reason"], message["stop_sequence"]

    with answering(server, "one two three"):
        assert stop() == ("one two three", "end_turn", None)
        assert stop(stop_sequences=["four", "two"]) == ("one ", "stop_sequence", "two")
        assert stop(max_tokens=1)[1] == "max_tokens"
        assert stop(messages=[*HI, {"role": "assistant", "content": "one two"}]) == (" three", "end_turn", None)
        assert Responses(server.url, stop="two").say("hi").text == "one "
        last = events_of(post(server, "/v1/responses", max_output_tokens=1, stream=True))[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    nearly_full = [{"role": "user", "content": "~" * (CONTEXT - 40)}]
    assert stop(messages=nearly_full, max_tokens=64_000)[1] == "model_context_window_exceeded"


def test_a_silent_stream_gets_events_that_its_client_counts(server):
    def first_line(path):
        with HTTP.stream("POST", server.url + path, json=BODIES[path] | {"stream": True}) as response:
            return next(response.iter_lines())

    with server.gate():
        lines = [in_background(first_line, path) for path in ("/v1/messages", "/v1/responses")]
        assert [line.result(DEADLINE_S) for line in lines] == ["event: ping", "event: response.created"]
    server.wait_idle()


def test_errors_are_in_each_dialects_terms(server):
    too_long = "~" * 2 * CONTEXT
    with pytest.raises(anthropic.BadRequestError, match=rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum"):
        Messages(server.url, stream=True).say(too_long)
    with pytest.raises(openai.BadRequestError, match=r"'input' takes .*context_length_exceeded"):
        Responses(server.url).say(too_long)
    failed = events_of(post(server, "/v1/responses", input=too_long, stream=True))[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    missing = post(server, "/v1/messages", model="other").json()
    assert (missing["type"], missing["error"]["type"]) == ("error", "not_found_error")
    counted = post(server, "/v1/messages/count_tokens", messages=[{"role": "user", "content": too_long}])
    assert counted.json()["input_tokens"] > len(too_long)


@pytest.mark.parametrize("dialect", [Responses, Messages])
def test_a_stream_that_fails_raises_in_its_sdk(server, dialect):
    poisoned = VOCABULARY.label_of(381)  # `Hash` gives logits that are not finite for it.
    with pytest.raises((openai.APIError, anthropic.APIError), match="finite"):
        dialect(server.url, stream=True).say(poisoned)


@pytest.mark.parametrize(
    ("path", "event"),
    [("/v1/responses", "ResponseEvent"), ("/v1/messages", "MessageEvent")],
    ids=["responses", "messages"],
)
def test_replies_and_events_are_as_the_openapi_document_has_them(server, path, event):
    document = HTTP.get(f"{server.url}/openapi.json").json()
    operation, components = document["paths"][path]["post"], {"components": document["components"]}

    def check(value, described):
        jsonschema.Draft202012Validator(described["content"]["application/json"]["schema"] | components).validate(value)

    tools = [{"type": "function" if "responses" in path else "custom", "name": "weather", "input_schema": {}}]
    check(BODIES[path] | {"tools": tools}, operation["requestBody"])
    with answering(server, CALLING):
        check(post(server, path, tools=tools).json(), operation["responses"]["200"])
        events = events_of(post(server, path, tools=tools, stream=True))
    check(post(server, path, seed="x").json(), operation["responses"]["400"])
    schema = {"items": {"$ref": f"#/components/schemas/{event}"}}
    jsonschema.Draft202012Validator(schema | components).validate(events)


# vLLM's fields


def test_vllms_fields_take_effect_and_survive_a_kill(server):
    def ask(**fields):
        return server.ask(prompt(20), **{"max_tokens": 40, "ignore_eos": False} | fields).choices[0]

    plain = ask()
    tokens, ending = plain["token_ids"], {"logit_bias": {str(END): 100}, "max_tokens": 60}
    ender = next(token for at, token in enumerate(tokens) if at > 20 and token not in tokens[:at])
    stop = re.search("[a-z]{2}", plain["text"][len(plain["text"]) // 2 :])[0]
    word = next(text for token in tokens[10:] if (text := VOCABULARY.label_of(token)).isalpha() and text.isascii())
    long_word = {"type": "string", "pattern": "^[a-f]{30}$"}
    cases = {
        "min_p": {"min_p": 1, "temperature": 2, "seed": 1},
        "min_tokens": {"min_tokens": 25, "stop_token_ids": [50], "logit_bias": {"50": 100}},
        "stop_token_ids": {"stop_token_ids": [ender]},
        "kept": {"stop": stop, "include_stop_str_in_output": True},
        "bad_words": {"bad_words": [word], "bad_words_token_ids": [ender]},
        "truncated": {"truncate_prompt_tokens": 19},
        "json": {"guided_json": json.dumps(long_word)} | ending,
        "choice": {"guided_choice": ["a" * 30, "b" * 30]} | ending,
        "regex": {"structured_outputs": {"regex": r"\d{30}"}} | ending,
        "grammar": {"guided_grammar": 'root ::= "(" [xy]{30} ")"'} | ending,
    }
    got = {name: ask(**fields) for name, fields in cases.items()}
    assert all(
        max(top.values()) == each
        for top, each in zip(*map(got["min_p"].get, ("top_logprobs", "token_logprobs")), strict=True)
    )
    assert got["min_tokens"]["token_ids"].index(50) == 25 and got["min_tokens"]["finish_reason"] == "stop"
    assert got["stop_token_ids"]["token_ids"] == tokens[: tokens.index(ender) + 1]
    assert got["kept"]["text"] == plain["text"].partition(stop)[0] + stop
    assert not {VOCABULARY.id_of(word), ender} & set(got["bad_words"]["token_ids"])
    assert got["truncated"] == server.ask(prompt(20)[1:], max_tokens=40).choices[0]
    forms = {"json": '"[a-f]{30}"', "choice": "a{30}|b{30}", "regex": r"\d{30}", "grammar": r"\([xy]{30}\)"}
    assert all(re.fullmatch(form, got[name]["text"]) for name, form in forms.items())
    asks = [partial(ask, **fields) for fields in cases.values()]
    assert across_a_kill(server, 28, asks) == list(got.values())


def test_prompt_logprobs_are_those_of_an_echo_also_across_a_kill(server):
    def chat():
        fields = {"max_tokens": 20, "temperature": 0, "n": 2, "logprobs": True, "top_logprobs": 1}
        reply = post(server, "/v1/chat/completions", prompt_logprobs=2, return_token_ids=True, **fields).json()
        return reply["prompt_token_ids"], reply["prompt_logprobs"], reply["choices"]

    tokens, scores, choices = twin = chat()
    [echo] = post(server, "/v1/completions", prompt=tokens, echo=True, logprobs=0, max_tokens=0).json()["choices"]
    found = [each and each[str(token)]["logprob"] for token, each in zip(tokens, scores, strict=True)]
    assert found == echo["logprobs"]["token_logprobs"] and found[0] is None
    assert all({each["rank"] for each in position.values()} - {None} == {1, 2} for position in scores[1:])
    assert {len(each["top_logprobs"]) for each in choices[1]["logprobs"]["content"]} == {1}
    [choice] = post(server, "/v1/completions", prompt=tokens, prompt_logprobs=2, logprobs=0).json()["choices"]
    assert choice["prompt_logprobs"] == scores and len(choice["logprobs"]["tokens"]) == 16
    [choice] = post(server, "/v1/completions", prompt=prompt(99), prompt_logprobs=0).json()["choices"]
    assert choice["logprobs"] is None and [len(each) for each in choice["prompt_logprobs"][1:]] == [1] * 98
    assert across_a_kill(server, len(tokens) - 1, [chat], n=2) == [twin]


def test_a_grammar_that_cannot_be_followed_is_a_400_that_names_its_field(server):
    for fields, param in [
        ({"guided_regex": "("}, "guided_regex"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "structured_outputs.grammar"),
    ]:
        response = post(server, "/v1/chat/completions", stream=True, **fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)


# Other routes


def test_tokenize_gives_a_requests_prompt_and_detokenize_its_text(server):
    asked = post(server, "/v1/chat/completions", max_tokens=1, return_token_ids=True).json()["prompt_token_ids"]
    reply = post(server, "/tokenize", messages=HI).json()
    assert reply == {"tokens": asked, "count": len(asked), "max_model_len": CONTEXT, "token_strs": None}
    text = "Tromsø <|end|>" * CONTEXT
    reply = post(server, "/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True).json()
    assert post(server, "/detokenize", tokens=reply["tokens"]).json() == {"prompt": text}
    assert reply["token_strs"][-1] == "<|end|>"
    assert post(server, "/tokenize", prompt="", add_special_tokens=False).json()["tokens"] == []
    for path, fields in [("/tokenize", {}), ("/detokenize", {"tokens": [10**6]}), ("/detokenize", {"tokens": ["a"]})]:
        assert post(server, path, **fields).status_code == 400


def test_a_known_route_that_is_lacking_says_so(server):
    error = post(server, "/v1/embeddings").json()["error"]
    assert error["code"] == "unsupported_route" and "only models that write text" in error["message"]
    assert "send the whole history" in HTTP.get(f"{server.url}/v1/responses/resp_1").text
    assert post(server, "/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    assert post(server, "/v1/nothing").json()["error"]["code"] is None


def test_only_a_named_page_may_call_and_only_the_model(server):
    def allows(origin, path):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        response = HTTP.options(server.url + path, headers=headers | {"access-control-request-headers": "x-api-key"})
        return response.status_code == 200 and response.headers.get("access-control-allow-origin") == origin

    assert all(allows(PAGE, path) and not allows("https://other.example", path) for path in [*BODIES, "/tokenize"])
    assert not any(allows(PAGE, path) for path in ("/v1/cluster", "/v1/cluster/restart", "/v1/cluster/logs"))
    for path, is_open in [("/v1/models", True), ("/v1/models/other", True), ("/v1/cluster", False)]:
        assert (
            "access-control-allow-origin" in HTTP.get(server.url + path, headers={"origin": PAGE}).headers
        ) == is_open
    assert HTTP.post(f"{server.url}/v1/cluster/restart", headers={"origin": PAGE}).status_code == 403
