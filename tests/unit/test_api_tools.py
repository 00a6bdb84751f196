"""What tools and schemas do to a prompt and to a grammar, and which of them are refused."""

import json
from pathlib import Path

import pytest
from llguidance import LLMatcher, LLTokenizer

from ipc.errors import Refused
from ipc.sampling import Token
from launcher.frontend.dialects.completions.formatters import ChatFormatter
from launcher.frontend.errors import ApiError
from launcher.frontend.reply.choice import make_choices
from launcher.frontend.reply.formats import FORMATS
from launcher.frontend.reply.parts import Part
from launcher.protocol.jobs import Output
from tests.chats import (
    BARE_TEMPLATE,
    DIGIT,
    TAGGED_TEMPLATE,
    TOOLS,
    chat_spec,
    json_schema,
    named,
    prompt_of,
    record,
    tool,
)
from tests.served import served_model

TINY = Path(__file__).parents[1] / "data/models/tiny-llama"
HI = {"role": "user", "content": "hi"}
CALLS = [
    {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}},
    {"id": "b", "type": "function", "function": {"name": "time", "arguments": ""}},
]
HISTORY = [HI, {"role": "assistant", "content": None, "tool_calls": CALLS}]
HISTORY += [{"role": "tool", "tool_call_id": "a", "content": "rain"}]


def load(template=None, parser=None, folder=TINY):
    return served_model(
        folder,
        vocab_size=400,
        max_model_len=4096,
        config={"eos_token_id": 2},
        chat_template=template,
        tool_call_parser=parser,
    )


PLAIN, TAGGED, BARE = load(), load(TAGGED_TEMPLATE), load(BARE_TEMPLATE)


def chat(model, **fields):
    return chat_spec(model, json.dumps({"messages": [HI], **fields}).encode())


def prompt(model, **fields):
    return prompt_of(model, **{"messages": [HI], **fields})


def refusal(model, **fields):
    with pytest.raises(ApiError) as raised:
        chat(model, **fields)
    assert raised.value.status == 400
    return raised.value


def test_the_format_comes_from_the_template_unless_the_flag_names_one():
    assert [model.call_format for model in (PLAIN, TAGGED, BARE)] == [*map(FORMATS.get, ("smollm2", "qwen", "llama3"))]
    assert load(TAGGED_TEMPLATE, "llama3").call_format == FORMATS["llama3"]
    with pytest.raises(Refused, match="--tool-call-parser cannot be 'xml': use one of granite, hermes, llama3"):
        load(parser="xml")


def test_auto_is_refused_only_if_the_template_teaches_a_format_that_is_not_known():
    assert "--tool-call-parser" in str(refusal(load("{{ tools }}"), tools=TOOLS))
    assert prompt(PLAIN, tools=TOOLS, tool_choice="none") == prompt(PLAIN)
    for choice in ("auto", "required", named("time")):
        assert json.dumps(TOOLS) in prompt(PLAIN, tools=TOOLS, tool_choice=choice)


def test_the_template_gets_tools_calls_and_results():
    text = prompt(TAGGED, messages=HISTORY, tools=TOOLS)
    assert all(json.dumps(each) in text for each in TOOLS)
    assert '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>' in text
    assert '<tool_call>{"name": "time", "arguments": {}}</tool_call>' in text and "tool\nrain" in text
    assert prompt(TAGGED, tools=TOOLS, tool_choice="none") == prompt(TAGGED)


def test_earlier_calls_reach_a_template_that_would_drop_or_refuse_them():
    assert 'I called weather with {"city": "Oslo"}.\nI called time with {}.' in prompt(PLAIN, messages=HISTORY)
    text = prompt(BARE, messages=HISTORY)
    assert '{"name": "weather", "parameters": {"city": "Oslo"}}' in text
    assert '{"name": "time", "parameters": {}}' in text


def custom(name, syntax=None, definition=None):
    grammar = {"format": {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}} if syntax else {}
    return {"type": "custom", "custom": {"name": name} | grammar}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(named, names)]}}


def test_allowed_tools_narrow_what_may_be_called():
    free = {"tools": TOOLS, "tool_choice": allowed("auto", "time")}
    assert chat(TAGGED, seed=1, **free) == chat(TAGGED, seed=1, tools=TOOLS[1:])
    forced = {"tools": TOOLS, "tool_choice": allowed("required", "time")}
    assert "weather" not in chat(TAGGED, **forced).grammar.serialized
    assert chat(TAGGED, **forced).reply.functions == {"time"} and prompt(TAGGED, **forced) == prompt(
        TAGGED, tools=TOOLS
    )
    assert prompt(TAGGED, tools=TOOLS, tool_choice=allowed("auto")) == prompt(TAGGED)


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({"refusal": "No."}, {"content": "No."}),
        ({"content": "Well.", "refusal": "No."}, {"content": "Well.\nNo."}),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, {"content": "No."}),
        ({"function_call": CALLS[0]["function"]}, {"tool_calls": CALLS[:1]}),
        ({"role": "function", "name": "weather", "content": "rain"}, {"role": "tool", "content": "rain"}),
        (
            {"tool_calls": [{"id": "a", "type": "custom", "custom": {"name": "sh", "input": "ls"}}]},
            {"tool_calls": [{"id": "a", "function": {"name": "sh", "arguments": '{"input": "ls"}'}}]},
        ),
    ],
)
def test_each_shape_of_message_reaches_the_prompt(given, plain):
    first, second = (prompt(TAGGED, messages=[HI, {"role": "assistant"} | each]) for each in (given, plain))
    assert first == second


def test_the_template_is_told_how_hard_to_think():
    model = load("{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }} {{ verbosity }}")
    assert prompt(model) == "hi   "
    assert prompt(model, reasoning_effort="high", verbosity="low") == "hi high True low"
    assert prompt(model, reasoning_effort="none") == "hi none False "
    assert prompt(model, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}) == "hi low False "


def test_a_format_with_no_schema_is_any_object():
    unshaped = {"type": "json_schema", "json_schema": {"name": "answer"}}
    assert chat(PLAIN, response_format=unshaped).grammar == chat(PLAIN, response_format={"type": "json_object"}).grammar


@pytest.mark.parametrize("arguments", ['{"city": "O', '{"a": "\\ud83d"}', "NaN"])
def test_arguments_that_are_not_json_stay_text(arguments):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}
    assert json.dumps(arguments) in prompt(TAGGED, messages=[message])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [tool("a"), tool("a")]}, "same name"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "no function named 'other'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "none, auto, required"),
        ({"tools": TOOLS, "tool_choice": allowed("auto", "other")}, "no function named 'other'"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "at least one function"),
        ({"tools": [{"type": "custom"}]}, "tools[0].custom"),
        ({"tools": [custom("sh", "lark", 'start: "ls"')], "tool_choice": "required"}, "Lark grammar cannot be"),
        ({"messages": [HI | {"content": [{"type": "file", "file": {"file_id": "a"}}]}]}, "cannot read 'file' parts"),
        ({"tools": [tool("a", DIGIT)], "tool_choice": "required"}, "must be object"),
        ({"response_format": json_schema({"title": "a" * 200_000})}, "the limit is 131072"),
        ({"messages": [HI | {"tool_calls": CALLS}]}, "only an assistant"),
    ],
)
def test_refusals_name_their_cause(fields, words):
    assert words in str(refusal(TAGGED, **fields))


@pytest.fixture(params=["text", "added", "special"])
def tagged(request, tmp_path):
    """The model, and a test of its grammars, with each way that a tokenizer may have of writing the tags."""
    saved = json.loads((TINY / "tokenizer.json").read_bytes())
    if request.param != "text":
        for token_id, tag in enumerate(["<think>", "</think>", "<tool_call>", "</tool_call>"], 384):
            added = {"id": token_id, "content": tag, "special": request.param == "special"}
            saved["added_tokens"].append(saved["added_tokens"][0] | added)
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    model, tokenizer = load(TAGGED_TEMPLATE, folder=tmp_path), LLTokenizer(json.dumps(saved), 400, [2])

    def allows(text, **fields):
        matcher = LLMatcher(tokenizer, chat(model, **fields).jobs[0].sampling.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        token_ids = model.vocabulary.encode(text, add_special_tokens=False).ids
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    return model, allows


WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
THOUGHT = "<think>\nHm <b>.\n</think>\n\n"


def test_forced_calls(tagged):
    _, allows = tagged
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert all(allows(text, **required) for text in (WEATHER, f"{TIME}\n{WEATHER}", THOUGHT + TIME))
    assert not any(allows(text, **required) for text in ("", "No.", THOUGHT, WEATHER.replace("city", "town")))
    assert not allows(f"{TIME}\n{TIME}", **required, parallel_tool_calls=False)
    only_time = {"tools": TOOLS, "tool_choice": named("time")}
    assert [allows(text, **only_time) for text in (TIME, WEATHER, f"{TIME}\n{TIME}")] == [True, False, False]


def test_a_custom_tool_is_shown_and_forced_as_a_function_of_one_text(tagged):
    model, allows = tagged
    assert "start: WORD" in prompt(model, tools=[custom("sh", "lark", "start: WORD")])
    forced = {"tools": [*TOOLS, custom("sh", "regex", "ls|pwd")], "tool_choice": custom("sh")}
    calls = [
        f'<tool_call>\n{{"name": "sh", "arguments": {{"input": "{text}"}}}}\n</tool_call>' for text in ("pwd", "lsx")
    ]
    assert [allows(text, **forced) for text in (*calls, TIME)] == [True, False, False]


@pytest.mark.parametrize(
    ("choice", "written", "expected"),
    [
        ("auto", '"a \\"b\\"\\n\\u00e9"}}\n</tool_call>', 'a "b"\né'),
        ("required", '"a \\"b\\"\\n\\u00e9"}}\n</tool_call>', 'a "b"\né'),
        ("required", '"cut sho\\u00', "cut sho"),
    ],
)
def test_a_custom_tools_call_comes_back_as_its_text(choice, written, expected):
    spec = chat(TAGGED, tools=[custom("sh")], tool_choice=choice)
    [reading] = make_choices(TAGGED.vocabulary, spec)
    text = '<tool_call>\n{"name": "sh", "arguments": {"input": ' + written
    for token_id in TAGGED.vocabulary.encode(text, add_special_tokens=False).ids:
        reading.add(Output(Token(token_id), None, 0))
    message = json.loads(ChatFormatter(TAGGED, spec).choice(reading.add(Output(Token(2), "stop", 0))))["message"]
    [call] = message["tool_calls"]
    assert (call["type"], call["custom"], message["content"]) == ("custom", {"name": "sh", "input": expected}, None)


def test_a_function_takes_only_the_arguments_that_it_lists(tagged):
    _, allows = tagged
    for more, allowed in [({}, False), ({"additionalProperties": True}, True), ({"required": ["city"]}, True)]:
        tools = [tool("weather", {"properties": {"day": DIGIT}} | more)]
        assert allows(WEATHER, tools=tools, tool_choice="required") == allowed


def test_a_schema_leaves_room_for_thought_and_for_calls(tagged):
    _, allows = tagged
    answer, fields = '{"n": 1}', {"response_format": json_schema(record(n=DIGIT))}
    assert all(allows(text, **fields) for text in (answer, '{"n":1}', THOUGHT + answer))
    assert not any(allows(text, **fields) for text in (TIME, '{"n": 11}', "{\n", THOUGHT + THOUGHT + answer))
    assert allows(TIME, tools=TOOLS, **fields) and allows(answer, tools=TOOLS, **fields)
    opened = fields | {"chat_template_kwargs": {"lead": "<think>\n"}}
    assert allows("Hm.</think>" + answer, **opened) and not allows(answer, **opened)
    assert not allows(THOUGHT + answer, **fields, chat_template_kwargs={"lead": THOUGHT})


def test_tags_are_seen_even_if_they_are_special_tokens(tagged):
    model, _ = tagged
    [choice] = make_choices(model.vocabulary, chat(model, tools=TOOLS))
    for token_id in model.vocabulary.encode(THOUGHT + TIME, add_special_tokens=False).ids:
        choice.add(Output(Token(token_id), None, 0))
    delta = choice.add(Output(Token(2), "stop", 0))
    assert delta.parts == [Part("reasoning_content", "Hm <b>."), Part("name", "time"), Part("arguments", "{}")]


def test_a_grammars_end_is_the_answers_even_under_ignore_eos():
    assert chat(PLAIN, response_format={"type": "json_object"}, ignore_eos=True).jobs[0].end_tokens == [2]
