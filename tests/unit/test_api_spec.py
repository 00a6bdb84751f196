"""From a body to jobs: what is accepted, what it means, and that every refusal names its field."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatCreateParamsBase
from openai.types.completion_create_params import CompletionCreateParamsBase

from ipc.codec import decode, encode
from launcher.frontend.dialects.completions.schema import ChatBody, CompletionBody
from launcher.frontend.errors import ApiError
from tests.chats import chat_spec, completion_spec
from tests.served import served_model

TINY = Path(__file__).parents[1] / "data/models/tiny-llama"
MODEL = served_model(TINY, name="tiny")
NAN, INFINITY, SURROGATE = float("nan"), float("inf"), "\ud83d"


def completion(**fields):
    return completion_spec(MODEL, json.dumps({"prompt": [7, 8], **fields}).encode())


def chat(content="hi", **fields):
    return chat_spec(MODEL, json.dumps({"messages": [{"role": "user", "content": content}], **fields}).encode())


def refusal(ask, *arguments, **fields):
    with pytest.raises(ApiError) as raised:
        ask(*arguments, **fields)
    return raised.value


def test_the_four_forms_of_prompt():
    [ids] = [job.prompt for job in completion(prompt="Shipment 1:").jobs]
    assert [job.prompt for job in completion(prompt=ids).jobs] == [ids]
    assert [job.prompt for job in completion(prompt=["Shipment 1:"] * 2).jobs] == [ids, ids]
    assert [job.prompt for job in completion(prompt=[ids, [5]]).jobs] == [ids, [5]]


def test_each_choice_of_each_prompt_is_a_job():
    jobs = completion(prompt=[[5], [6]], n=2, seed=9).jobs
    expected = [([5], 9, 0), ([5], 9, 1), ([6], 9, 0), ([6], 9, 1)]
    assert [(job.prompt, job.sampling.seed, job.sampling.choice) for job in jobs] == expected


def test_seeds():
    assert completion(seed=0).jobs[0].sampling.seed == 0
    assert completion(seed=-1).jobs[0].sampling.seed == 2**64 - 1
    unseeded = completion(prompt=[[5], [5]]).jobs + completion(prompt=[5]).jobs
    assert len({job.sampling.seed for job in unseeded}) == 3


def test_max_tokens():
    assert completion().jobs[0].max_tokens == 16
    assert completion(prompt=[5] * 63).jobs[0].max_tokens == 1
    assert completion(max_tokens=62).jobs[0].max_tokens == 62
    assert chat(max_tokens=3, max_completion_tokens=4).jobs[0].max_tokens == 4
    [job] = chat().jobs
    assert len(job.prompt) + job.max_tokens == 64


def test_fields_reach_the_job():
    [job] = completion(logit_bias={"5": -100, "0": 1.5}, logprobs=0, cache_salt="team", presence_penalty=1).jobs
    assert (job.sampling.bias_tokens, job.sampling.bias_values) == ([5, 0], [-100.0, 1.5])
    assert (job.sampling.logprobs, job.sampling.presence_penalty, job.cache_salt, job.end_tokens) == (0, 1, "team", [2])
    assert completion(ignore_eos=True).jobs[0].end_tokens == []
    assert [chat(**fields).jobs[0].sampling.logprobs for fields in ({}, {"logprobs": True})] == [None, 0]


@pytest.mark.parametrize("fields", [{"temperature": 1e-300}, {"top_p": 0}])
def test_the_limit_of_sampling_is_greedy(fields):
    assert completion(**fields).jobs[0].sampling.temperature == 0


def test_content_parts_are_joined():
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    assert chat(parts, seed=1) == chat("hi", seed=1)


def test_nulls_and_harmless_fields_change_nothing():
    nulls = dict.fromkeys(ChatBody.model_fields.keys() - {"messages", "seed"} | {"audio", "unheard_of"})
    harmless = {"user": "u", "metadata": {"a": "b"}, "tools": [], "tool_choice": "none", "store": False}
    harmless |= {"length_penalty": 1.0, "include_reasoning": True, "spaces_between_special_tokens": True}
    assert chat(seed=1, response_format={"type": "text"}, **harmless) == chat(seed=1, **nulls) == chat(seed=1)


def test_a_reply_can_be_sent_back_as_a_message():
    reply = {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": []}
    assert chat(messages=[reply]).jobs[0].prompt == chat(messages=[{"role": "assistant", "content": ""}]).jobs[0].prompt


BAD_FOR_BOTH = {
    "model": [5, SURROGATE],
    "temperature": [NAN, INFINITY, -0.1, 2.1, "1", True, 10**400],
    "top_p": [NAN, -0.1, 1.1],
    "top_k": [-2, 1.5, 2**64],
    "presence_penalty": [NAN, 2.1],
    "frequency_penalty": [-INFINITY, -2.1],
    "repetition_penalty": [NAN, 0, 1e-300, 1e300],
    "max_tokens": [0, -1, 1.5, True, "5", 2**64],
    "max_completion_tokens": [0, 2**64],
    "n": [0, 129, 2**64],
    "seed": [2**64, -(2**63) - 1, 0.5, NAN],
    "stop": [5, [5], [""], SURROGATE, ["a"] * 17, "a" * 257],
    "logit_bias": [
        [],
        {"384": 1},
        {"-1": 1},
        {"x": 1},
        {"²": 1},
        {SURROGATE: 1},
        {"9" * 5000: 1},
        {"5": NAN},
        {"5": 101},
    ],
    "stream": ["yes"],
    "stream_options": [True, {"include_usage": 3}],
    "cache_salt": [5, SURROGATE, "a" * 1025],
    "tools": [[{"type": "function"}]],
    "tool_choice": ["required"],
    "response_format": ["json", {"type": "xml"}, {"type": "json_schema"}, {"type": "json_schema", "json_schema": {}}],
    "echo": ["yes"],
    "suffix": ["x"],
    "best_of": [2, True],
    "min_p": [NAN, -0.1, 1.1, "0.1"],
    "temprature": [0],
}
BAD_FOR_COMPLETIONS = {
    "prompt": [
        *[None, "", [], [[]], [""], 5, {}, [5, "a"], ["a", 5], [[[5]]], ["a"] * 1025],
        *[[384], [-1], [2**64], [1.0], [NAN], [True], SURROGATE, ["a", SURROGATE]],
    ],
    "logprobs": [-1, 21, True],
}
BAD_FOR_CHATS = {
    "messages": [None, [], "hi", ["hi"], [{}], [{"role": "king", "content": "hi"}], [{"role": "user"}]]
    + [[{"role": "user", "content": content}] for content in (5, [], ["hi"], SURROGATE, [{"type": "image_url"}])]
    + [[{"role": "user", "content": "hi", "name": SURROGATE}], [{"role": "assistant", "tool_calls": [{"id": "a"}]}]],
    "logprobs": [5],
    "echo": [True],
    "top_logprobs": [-1, 21, 2],
    "functions": [[{}], "f"],
    "function_call": ["required", {}, {"name": "f"}],
    "chat_template_kwargs": [[], {"messages": []}, {"a": [SURROGATE]}, {"a": NAN}],
}


@pytest.mark.parametrize(
    ("ask", "field", "values"),
    [(completion, *item) for item in (BAD_FOR_BOTH | BAD_FOR_COMPLETIONS).items()]
    + [(chat, *item) for item in (BAD_FOR_BOTH | BAD_FOR_CHATS).items()],
)
def test_a_bad_value_is_a_400_that_names_its_field(ask, field, values):
    for value in values:
        error = refusal(ask, **{field: value})
        assert error.status == 400, value
        assert error.param.startswith(field) and field in str(error), value
        assert str(error).isprintable() and len(str(error)) < 300, value


OPENAIS_VALUES = {
    "best_of": 2,
    "echo": False,
    "frequency_penalty": 0.5,
    "logit_bias": {"5": 1},
    "max_completion_tokens": 5,
    "max_tokens": 5,
    "metadata": {"a": "b"},
    "modalities": ["text"],
    "model": "tiny",
    "n": 2,
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "a"},
    "presence_penalty": 0.5,
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "xhigh",
    "response_format": {"type": "json_schema", "json_schema": {"name": "a"}},
    "safety_identifier": "a",
    "seed": 1,
    "service_tier": "flex",
    "stop": "a",
    "store": True,
    "stream_options": {"include_usage": True, "include_obfuscation": False},
    "temperature": 0.5,
    "top_p": 0.5,
    "user": "a",
    "verbosity": "low",
}


@pytest.mark.parametrize(
    ("make", "body", "kind"),
    [
        (completion_spec, {"prompt": "a"}, CompletionCreateParamsBase),
        (chat_spec, {"messages": [{"role": "user", "content": "a"}]}, ChatCreateParamsBase),
    ],
)
def test_the_openai_packages_fields_are_served_together(make, body, kind):
    given = {name: OPENAIS_VALUES.get(name) for name in kind.__annotations__} | body
    assert len(make(replace(MODEL, end_tokens=[2]), json.dumps(given).encode()).jobs) == 2


@pytest.mark.parametrize("field", ["audio", "moderation", "web_search_options"])
def test_a_service_that_paddock_does_not_have_is_refused_by_name(field):
    assert refusal(chat, **{field: {}}).param == field


def test_a_body_of_many_values_is_read_like_any_other():
    ids = [index % 384 for index in range(60)]
    padded = completion(prompt=ids, temperature=0.25, seed=-3, stop="é\n", user=[[], {"a": None}] * 20_000)
    assert padded == completion(prompt=ids, temperature=0.25, seed=-3, stop="é\n")
    assert "at most 1024" in str(refusal(completion, logit_bias=dict.fromkeys(map(str, range(50_000)), 1)))
    assert refusal(completion_spec, MODEL, b"[" + b"1," * 50_000).code == "invalid_json"


def test_a_text_far_past_the_context_never_reaches_the_tokenizer_whole(monkeypatch):
    model, lengths, encode = replace(MODEL, max_model_len=200_000), [], MODEL.vocabulary.encode
    monkeypatch.setattr(
        MODEL.vocabulary, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    )
    too_long = refusal(completion_spec, model, json.dumps({"prompt": "7" * 1_000_000}).encode())
    assert too_long.code == "context_length_exceeded" and 0 < sum(lengths) < 300_000
    [job] = completion_spec(model, json.dumps({"prompt": "7" * 199_990, "max_tokens": 1}).encode()).jobs
    assert job.prompt == encode("7" * 199_990, add_special_tokens=True).ids


def test_too_many_choices():
    assert len(completion(prompt=[[5]] * 8, n=128).jobs) == 1024
    assert refusal(completion, prompt=[[5]] * 9, n=128).param == "n"


def test_an_integer_too_long_for_python_still_names_its_field():
    assert refusal(completion_spec, MODEL, b'{"prompt": "a", "seed": %s}' % (b"9" * 5000)).param == "seed"


@pytest.mark.parametrize("data", [b"", b"{", b"[]", b'"a"', b'{"prompt": "\xff"}', b"[" * 100_000], ids=range(6))
def test_a_body_that_is_no_json_object(data):
    assert refusal(completion_spec, MODEL, data).code == "invalid_json"


def test_another_models_name_is_a_404():
    error = refusal(chat, model="other\n")
    assert (error.status, error.code) == (404, "model_not_found")
    assert "other\\n" in str(error)


@pytest.mark.parametrize(
    ("ask", "fields"),
    [
        (completion, {"prompt": [5] * 64}),
        (completion, {"prompt": [[5], [5] * 60], "max_tokens": 5}),
        (completion, {"prompt": "7 " * 100}),
        (completion, {"prompt": "word " * 100_000}),
        (chat, {"content": "7 " * 100}),
        (chat, {"max_completion_tokens": 64}),
    ],
)
def test_past_the_context(ask, fields):
    error = refusal(ask, **fields)
    assert (error.status, error.code) == (400, "context_length_exceeded")
    assert "maximum context length is 64 tokens" in str(error) and error.code in str(error)


def random_json(rng, depth=2):
    atoms = [None, True, False, 0, 1, -1, 5, 383, 384, 2**63, 2**64, 0.5, 1e308, NAN, "", "a", "5", "user", SURROGATE]
    kind = rng.randrange(4) if depth else 0
    if kind < 2:
        return rng.choice(atoms)
    items = [random_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    return items if kind == 2 else {rng.choice(["role", "content", "type", "5", SURROGATE]): item for item in items}


@pytest.mark.parametrize(("ask", "kind"), [(completion, CompletionBody), (chat, ChatBody)])
def test_any_body_is_refused_or_can_be_sent_to_a_worker(ask, kind):
    accepted = 0
    for seed in range(7000):
        rng = random.Random(seed)
        try:
            jobs = ask(**{field: random_json(rng) for field in rng.sample(list(kind.model_fields), 2)}).jobs
        except ApiError as error:
            assert 400 <= error.status < 500 and error.param, seed
            continue
        accepted += 1
        sent = [jobs[0].prompt, jobs[0].sampling, jobs[0].max_tokens, jobs[0].cache_salt]
        assert decode(encode(sent)) == sent, seed
        assert jobs[0].max_tokens >= 1 and len(jobs[0].prompt) + jobs[0].max_tokens <= 64, seed
    assert accepted > 50
