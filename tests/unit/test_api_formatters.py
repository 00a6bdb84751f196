"""The JSON of chat and text completions: chunks, whole replies and log-probabilities."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from ipc.sampling import Token
from launcher.frontend.dialects.completions.formatters import ChatFormatter, CompletionFormatter
from launcher.frontend.errors import ApiError
from launcher.frontend.reply.choice import Delta, Usage
from launcher.frontend.reply.parts import Part
from launcher.frontend.spec import MAX_LOGPROBS
from tests.chats import chat_spec, completion_spec
from tests.served import served_model

TINY = Path(__file__).parents[1] / "data/models/tiny-llama"
MODEL = served_model(TINY, name="tiny")
AWKWARD = -(0.1 + 0.2)
TOKEN = Token(2, AWKWARD, [1, 0], [-5e-324, float("-inf")])
DELTA = Delta(0, True, [Part("content", "a\u2028b")], [TOKEN], [0], "stop")


def test_a_completions_logprobs_are_exact_and_finite_and_include_the_sampled_token():
    spec = completion_spec(MODEL, b'{"prompt": "a", "logprobs": 2, "stream": true}')
    [chunk] = CompletionFormatter(MODEL, spec).chunks(DELTA)
    assert len(chunk.splitlines()) == 1
    assert json.loads(chunk)["choices"][0]["logprobs"] == {
        "tokens": ["<|end|>"],
        "token_logprobs": [AWKWARD],
        "top_logprobs": [{"<|start|>": -5e-324, "<|pad|>": -9999.0, "<|end|>": AWKWARD}],
        "text_offset": [0],
    }


def test_a_chats_logprobs_are_exact_and_finite():
    spec = chat_spec(MODEL, b'{"messages": [{"role": "user", "content": "a"}], "logprobs": true, "top_logprobs": 2}')
    [entry] = json.loads(ChatFormatter(MODEL, spec).choice(DELTA))["logprobs"]["content"]
    assert (entry["token"], entry["logprob"], bytes(entry["bytes"])) == ("<|end|>", AWKWARD, b"<|end|>")
    assert [top["logprob"] for top in entry["top_logprobs"]] == [-5e-324, -9999.0]


@pytest.mark.parametrize("is_chat", [True, False])
def test_a_long_delta_is_written_in_short_fragments_that_add_up_to_the_same(is_chat):
    if is_chat:
        spec = chat_spec(MODEL, b'{"messages": [{"role": "user", "content": "a"}], "logprobs": true}')
    else:
        spec = completion_spec(MODEL, b'{"prompt": "abc", "logprobs": 2, "echo": true}')
    formatter = (ChatFormatter if is_chat else CompletionFormatter)(MODEL, spec)
    delta = replace(DELTA, tokens=[TOKEN] * 3000, offsets=[0] * 3000, prompt_scores=[TOKEN] * 2)
    events, whole = list(formatter.events(delta)), list(formatter.whole([delta, DELTA], Usage(1, 0, 1)))
    assert "".join(events) == "".join(f"data: {chunk}\n\n" for chunk in formatter.chunks(delta))
    assert json.loads("".join(whole))["choices"] == [json.loads(formatter.choice(each)) for each in (delta, DELTA)]
    assert max(map(len, events + whole)) < len("".join(whole)) / 20


def test_a_reply_has_a_limit_on_its_logprobs():
    model, most = replace(MODEL, max_model_len=4096), MAX_LOGPROBS // (128 * 21)
    scoring = {"prompt": [7] * (most - 1), "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
    chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20, "n": 128}
    assert completion_spec(model, json.dumps(scoring).encode()).jobs[0].max_tokens == 1
    assert chat_spec(model, json.dumps(chat).encode()).jobs[0].max_tokens == most
    for make, body in [
        (completion_spec, scoring | {"max_tokens": 2}),
        (completion_spec, scoring | {"prompt": [7] * 4000, "max_tokens": 0}),
        (chat_spec, chat | {"max_tokens": most + 1}),
    ]:
        with pytest.raises(ApiError, match="at most 1,048,576 log-probabilities"):
            make(model, json.dumps(body).encode())


@pytest.mark.parametrize("fields", [{}, {"stream_options": {"include_usage": True}}, {"return_token_ids": True}])
@pytest.mark.parametrize("text", ["a", "?", '"\u2028\\'])
def test_the_short_way_to_an_event_gives_the_same_bytes(fields, text):
    model, fields = replace(MODEL, name="?"), fields | {"stream": True, "n": 2}
    chat = chat_spec(model, json.dumps({"messages": [{"role": "user", "content": "a"}]} | fields).encode())
    completion = completion_spec(model, json.dumps({"prompt": "a", "echo": True} | fields).encode())
    for formatter in (ChatFormatter(model, chat), CompletionFormatter(model, completion)):
        for index, is_first, reason in [(0, True, None), (0, False, None), (1, False, None), (0, False, "length")]:
            delta = Delta(index, is_first, [Part("content", text)], [TOKEN], [0], reason)
            assert list(formatter.events(delta)) == [f"data: {chunk}\n\n" for chunk in formatter.chunks(delta)]
