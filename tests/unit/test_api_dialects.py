"""From the bodies of the Responses and Messages APIs to jobs, and vLLM's fields about the prompt."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest

from launcher.frontend.dialects.anthropic.exchanges import CreateMessage
from launcher.frontend.dialects.completions.exchanges import ChatCompletion
from launcher.frontend.dialects.responses.exchange import CreateResponse
from launcher.frontend.errors import ApiError
from launcher.frontend.vocabulary import Vocabulary
from tests.chats import TAGGED_TEMPLATE, WORD, chat_spec, completion_spec, json_schema, named, record
from tests.served import served_model

TINY = Path(__file__).parents[1] / "data/models/tiny-llama"
TEMPLATE = TAGGED_TEMPLATE.replace("<|start|>assistant\n", "{{ '<|start|>assistant\\n' * add_generation_prompt }}")
TOKENIZER = json.loads((TINY / "tokenizer.json").read_bytes())
TOKENIZER["post_processor"]["single"].insert(0, {"SpecialToken": {"id": "first", "type_id": 0}})
TOKENIZER["post_processor"]["special_tokens"]["first"] = {"id": "first", "ids": [1], "tokens": ["<|start|>"]}
MODEL = replace(
    served_model(TINY, max_model_len=999, chat_template=TEMPLATE),
    vocabulary=Vocabulary(json.dumps(TOKENIZER)),  # It puts a token before each text.
)
SCHEMA = record(city=WORD)
FUNCTION = {"name": "weather", "description": "By city.", "parameters": SCHEMA}
HI = [{"role": "user", "content": "hi"}]


def texts(*each, kind="text"):
    return [{"type": kind, "text": text} for text in each]


# One conversation in each dialect.
BODIES = {
    ChatCompletion: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Weather?"},
            {
                "role": "assistant",
                "reasoning": "Rain?",
                "content": "Wait.",
                "tool_calls": [{"id": "c", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "sleet"},
            {"role": "system", "content": "It is noon."},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "max_tokens": 9,
    },
    CreateResponse: {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": texts("Weather?", kind="input_text")},
            {"type": "reasoning", "summary": [], "encrypted_content": "another server's"},
            {"type": "reasoning", "content": texts("Rain?", kind="reasoning_text")},
            {"role": "assistant", "content": texts("Wait.", kind="output_text")},
            {"type": "web_search_call", "id": "w"},
            {"type": "function_call", "call_id": "c", "name": "weather", "arguments": '{"city": "Oslo"}'},
            {"type": "function_call_output", "call_id": "c", "output": texts("sle", "et", kind="input_text")},
            {"role": "developer", "content": "It is noon."},
        ],
        "tools": [{"type": "function", **FUNCTION}, {"type": "web_search"}],
        "max_output_tokens": 9,
        "reasoning": None,
        "include": ["reasoning.encrypted_content"],
    },
    CreateMessage: {
        "system": texts("x-anthropic-billing-header: cch=1f2e;", "Be brief."),
        "messages": [
            {"role": "user", "content": [texts("Weather?")[0] | {"cache_control": {"type": "ephemeral"}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Rain?", "signature": "s"},
                    *texts("Wait."),
                    {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": texts("sleet")}]},
            {"role": "system", "content": "It is noon."},
        ],
        "tools": [
            {"name": "weather", "description": "By city.", "input_schema": SCHEMA},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "max_tokens": 9,
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": []},
    },
}


def job_of(dialect, **fields):
    [job] = chat_spec(MODEL, json.dumps(BODIES[dialect] | {"seed": 1} | fields).encode(), dialect).jobs
    return job


def text_of(job):
    return b"".join(map(MODEL.vocabulary.bytes_of, job.prompt)).decode()


def test_the_history_is_in_its_order_and_without_what_changes_between_turns():
    assert text_of(job_of(CreateMessage)).partition("<|end|>")[2].split("<|start|>")[1:] == [
        "system\nBe brief.<|end|>\n",
        "user\nWeather?<|end|>\n",
        'assistant\n<think>Rain?</think>Wait.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
        "<|end|>\n",
        "tool\nsleet<|end|>\n",
        "system\nIt is noon.<|end|>\n",
        "assistant\n",
    ]


@pytest.mark.parametrize(
    ("chat", "response", "message"),
    [
        ({}, {}, {}),
        ({"tool_choice": "none"}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}),
        ({"tool_choice": "required"}, {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        (
            {"tool_choice": named("weather")},
            {"tool_choice": {"type": "function", "name": "weather"}},
            {"tool_choice": {"type": "tool", "name": "weather"}},
        ),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
        (
            {"response_format": json_schema(SCHEMA)},
            {"text": {"format": {"type": "json_schema", "schema": SCHEMA, "strict": True}}},
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        ),
        [{"min_p": 0.1, "min_tokens": 2, "stop_token_ids": [9], "bad_words": ["a"], "guided_choice": ["b"]}] * 3,
        [{"truncate_prompt_tokens": 50, "add_generation_prompt": False, "add_special_tokens": True}] * 3,
    ],
)
def test_the_dialects_make_the_same_job(chat, response, message):
    job = job_of(ChatCompletion, **chat)
    assert job == job_of(CreateResponse, **response) == job_of(CreateMessage, **message)
    assert (job == job_of(ChatCompletion)) == (not chat)


def test_reasoning_is_accepted_under_both_names():
    messages = copy.deepcopy(BODIES[ChatCompletion]["messages"])
    messages[2]["reasoning_content"] = messages[2].pop("reasoning")
    assert job_of(ChatCompletion, messages=messages) == job_of(ChatCompletion)


@pytest.mark.parametrize(
    ("dialect", "fields", "param", "advice"),
    [
        (CreateResponse, {"previous_response_id": "resp_1"}, "previous_response_id", "send the whole history"),
        (CreateResponse, {"background": True}, "background", "stores no responses"),
        (CreateResponse, {"input": [{"type": "item_reference"}]}, "input[0]", "send the whole history"),
        (CreateResponse, {"input": [{**HI[0], "content": [{"type": "input_file"}]}]}, "input[0].content[0]", "as text"),
        (CreateResponse, {"tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "no function named 'x'"),
        (CreateMessage, {"max_tokens": None}, "max_tokens", "required"),
        (CreateMessage, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role", "'assistant'"),
        (CreateMessage, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "'guided_regex'"),
        (ChatCompletion, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1"),
        (ChatCompletion, {"min_tokens": 10}, "min_tokens", "from 0 to 9"),
        (ChatCompletion, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "'stream'"),
        (
            ChatCompletion,
            {"continue_final_message": True, "add_generation_prompt": True},
            "continue_final_message",
            "'add_generation_prompt'",
        ),
    ],
)
def test_a_refusal_names_its_field_and_the_way_out(dialect, fields, param, advice):
    with pytest.raises(ApiError, match=advice) as raised:
        job_of(dialect, **fields)
    assert (raised.value.status, raised.value.param) == (400, param)


def variations(value):
    """`value` with each of its parts, in turn, replaced by something of another kind."""
    yield from (None, True, -1, 1e400, "", "\ud83d", [], [[]], {}, {"type": []})
    if isinstance(value, dict):
        yield from (value | {key: other} for key in value for other in variations(value[key]))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in variations(item))


@pytest.mark.parametrize("dialect", [CreateResponse, CreateMessage])
def test_a_damaged_body_is_served_or_refused(dialect):
    statuses = set()
    for body in variations(BODIES[dialect]):
        try:
            statuses.add(200 * len(chat_spec(MODEL, json.dumps(body).encode(), dialect).jobs))
        except ApiError as error:
            statuses.add(error.status)
            str(error).encode()
    assert statuses == {200, 400}


def test_the_agents_dialects_lower_a_limit_that_the_context_has_no_room_for():
    for job in (job_of(CreateResponse, max_output_tokens=64_000), job_of(CreateMessage, max_tokens=64_000)):
        assert len(job.prompt) + job.max_tokens == MODEL.max_model_len


def test_a_probe_with_no_input_is_answered():
    assert text_of(job_of(CreateResponse, input=[])).endswith("<|start|>user\n<|end|>\n<|start|>assistant\n")


def test_where_a_chats_prompt_begins_and_ends():
    def prompt(**fields):
        messages = [*HI, {"role": "assistant", "content": "Well, "}]
        return job_of(ChatCompletion, messages=messages, tools=[], **fields)

    whole = prompt().prompt
    assert text_of(prompt(add_generation_prompt=False)).endswith("Well, <|end|>\n")
    assert text_of(prompt(continue_final_message=True)).endswith("<|start|>assistant\nWell, ")
    assert prompt(add_special_tokens=True).prompt[1:] == whole
    assert prompt(truncate_prompt_tokens=5).prompt == whole[-5:]


def test_a_truncated_text_keeps_what_the_tokenizer_puts_first():
    def prompt(**fields):
        return completion_spec(MODEL, json.dumps({"prompt": "~" * 500 + "end"} | fields).encode()).jobs[0].prompt

    first, *rest = prompt()
    assert prompt(add_special_tokens=False) == rest
    assert prompt(truncate_prompt_tokens=5) == [first, *rest[-4:]]
    assert len(prompt(prompt="~" * 5000, truncate_prompt_tokens=-1, max_tokens=99)) == MODEL.max_model_len - 99
