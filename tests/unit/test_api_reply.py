"""Reasoning and tool calls in a model's output, however that is cut into tokens."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from ipc.sampling import Token
from launcher.frontend.dialects.completions.formatters import ChatFormatter
from launcher.frontend.reply.choice import make_choices
from launcher.protocol.jobs import Output
from tests.chats import BARE_TEMPLATE, TAGGED_TEMPLATE, TOOLS, add_up, calls_of, chat_spec
from tests.served import served_model

TINY = Path(__file__).parents[1] / "data/models/tiny-llama"
TAGGED, BARE = (
    served_model(TINY, max_model_len=4096, chat_template=template) for template in (TAGGED_TEMPLATE, BARE_TEMPLATE)
)
LISTED = served_model(TINY, max_model_len=4096, chat_template=TAGGED_TEMPLATE, tool_call_parser="granite")
OSLO, TIME = '{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "time", "arguments": {}}'
BARE_OSLO, BARE_TIME = (call.replace("arguments", "parameters") for call in (OSLO, TIME))
OSLO_CALL, TIME_CALL = ("weather", '{"city": "Oslo"}'), ("time", "{}")


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


class AnyTokens:
    """A vocabulary with a token for each of these byte strings."""

    special_ids = frozenset()

    def __init__(self, tokens):
        self.bytes_of = tokens.__getitem__

    def id_of(self, token):
        return None


def spec(model, **fields):
    body = {"messages": [{"role": "user", "content": "hi"}], "tools": TOOLS, "seed": 1} | fields
    return chat_spec(model, json.dumps(body).encode())


def deltas_of(spec, tokens, reason):
    [choice] = make_choices(AnyTokens([*tokens, b""]), spec)
    for token_id in range(len(tokens) + 1):
        if delta := choice.add(Output(Token(token_id), reason if token_id == len(tokens) else None, 0)):
            yield delta
            if delta.finish_reason:
                return


def whole(model, spec, text, reason="stop"):
    [delta] = deltas_of(spec, [text.encode()], reason)
    choice = json.loads(ChatFormatter(model, spec).choice(delta))
    return choice["message"], choice["finish_reason"]


def streamed(model, spec, tokens, reason="stop"):
    spec = replace(spec, stream=True)
    formatter = ChatFormatter(model, spec)
    return [json.loads(chunk) for delta in deltas_of(spec, tokens, reason) for chunk in formatter.chunks(delta)]


@pytest.mark.parametrize(
    ("model", "text", "content", "calls"),
    [
        (TAGGED, tagged(OSLO), None, [OSLO_CALL]),
        (LISTED, f"<|tool_call|>[{OSLO}, {TIME}]", None, [OSLO_CALL, TIME_CALL]),
        (LISTED, f"Let me see. <tool_call> [\n{TIME}\n]\n", "Let me see.", [TIME_CALL]),
        (TAGGED, f"Let me see.\n{tagged(OSLO)}\n{tagged(TIME)}\n", "Let me see.", [OSLO_CALL, TIME_CALL]),
        (TAGGED, f"One {tagged(TIME)} more.", "One more.", [TIME_CALL]),
        (TAGGED, tagged('{"arguments": {"city":"Oslo"}, "name": "weather"}'), None, [OSLO_CALL]),
        (TAGGED, tagged('{"name": "time"}'), None, [TIME_CALL]),
        (TAGGED, '<tool_call>{"name": ' + tagged(TIME), '<tool_call>{"name":', [TIME_CALL]),
        (BARE, BARE_OSLO, None, [OSLO_CALL]),
        (BARE, f"<|python_tag|>{BARE_OSLO}; {BARE_TIME}\n{OSLO}\n", None, [OSLO_CALL, TIME_CALL, OSLO_CALL]),
        (BARE, '{"type": "function", "name": "time", "parameters": {}}', None, [TIME_CALL]),
    ],
)
def test_calls(model, text, content, calls):
    message, reason = whole(model, spec(model), text)
    assert (message["content"], calls_of(message), reason) == (content, calls, "tool_calls")
    assert len({call["id"] for call in message["tool_calls"]}) == len(calls)


@pytest.mark.parametrize("city", ["</tool_call>", '}}"{', "\\", "马\n", "\ud83d"])
def test_arguments_may_hold_anything(city):
    call = json.dumps({"name": "weather", "arguments": {"city": city}})
    [(_, arguments)] = calls_of(whole(TAGGED, spec(TAGGED), tagged(call))[0])
    assert json.loads(arguments.encode()) == {"city": city}


@pytest.mark.parametrize(
    ("model", "text"),
    [
        *[(TAGGED, text) for text in (" a < b \n", "<tool_cal", "<tool_call>", f"<tool_call>{OSLO}", OSLO, "<thin")],
        *[(TAGGED, tagged(call)) for call in ("hello", OSLO[:-1], OSLO + "}", "[]", "{}", '{"name": []}')],
        (TAGGED, tagged(OSLO.replace("weather", "unknown"))),
        (TAGGED, tagged(OSLO.replace('"Oslo"', "1e999"))),
        (TAGGED, tagged('{"name": "time", "arguments": 5}')),
        pytest.param(
            TAGGED, tagged('{"name": "time", "arguments": {"a": ' + "[" * 3000 + "]" * 3000 + "}}"), id="deep"
        ),
        (TAGGED, "I <think> not </think>"),
        *[(BARE, text) for text in (f"Try {BARE_OSLO}", f"{BARE_OSLO} is a call", BARE_OSLO[:-1], "; x", "\n", "")],
        (BARE, '{"name": "time", "age": 3}'),
    ],
)
def test_what_only_looks_like_a_call_is_text(model, text):
    assert whole(model, spec(model), text) == ({"role": "assistant", "content": text, "refusal": None}, "stop")


def test_without_a_tool_to_call_a_call_is_text():
    for fields in ({"tools": None}, {"tool_choice": "none"}):
        assert whole(TAGGED, spec(TAGGED, **fields), tagged(OSLO))[0]["content"] == tagged(OSLO)


def test_without_parallel_calls_the_first_ends_the_reply():
    message, reason = whole(TAGGED, spec(TAGGED, parallel_tool_calls=False), tagged(OSLO) + tagged(TIME))
    assert (message["content"], calls_of(message), reason) == (None, [OSLO_CALL], "tool_calls")


@pytest.mark.parametrize(
    ("lead", "text", "reasoning", "content"),
    [
        ("", "<think>\nOne,\n\ntwo.\n</think>\n\nThree. ", "One,\n\ntwo.", "Three. "),
        ("", "\n<think>\n\n</think>\n\nHi", None, "Hi"),
        ("", "<think>Cut short </thi", "Cut short </thi", ""),
        ("", f"<think>{tagged(OSLO)}</think>No.", tagged(OSLO), "No."),
        ("<think>\n", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("<think>\n\n</think>\n\n", "Yes.", None, "Yes."),
    ],
)
def test_reasoning(lead, text, reasoning, content):
    message, _ = whole(TAGGED, spec(TAGGED, chat_template_kwargs={"lead": lead}), text)
    assert (message.get("reasoning_content"), message["content"], calls_of(message)) == (reasoning, content, [])


@pytest.mark.parametrize(("model", "text"), [(TAGGED, tagged(OSLO)), (BARE, BARE_OSLO)])
def test_a_forced_calls_arguments_are_sent_as_they_come(model, text):
    forced = spec(model, tool_choice="required")
    chunks = streamed(model, forced, [letter.encode() for letter in text])
    fragments = [call["function"] for each in chunks for call in each["choices"][0]["delta"].get("tool_calls", [])]
    assert fragments == [{"name": "weather", "arguments": ""}, *({"arguments": letter} for letter in OSLO_CALL[1])]

    for reason in ("length", "stop"):  # as by a stop string
        message, given = whole(model, forced, text[: text.index("slo")], reason)
        assert (calls_of(message), given) == ([("weather", '{"city": "O')], reason)


@pytest.mark.parametrize(("model", "text"), [(TAGGED, f"{tagged(OSLO)}\n{tagged(TIME)}"), (BARE, BARE_OSLO)])
def test_a_forced_call_is_never_content_wherever_it_is_cut_short(model, text):
    forced = spec(model, tool_choice="required")
    for end in range(len(text)):
        message, reason = whole(model, forced, text[:end], "length")
        assert (message["content"], reason) == (None, "length")
        assert not add_up(streamed(model, forced, [letter.encode() for letter in text[:end]], "length"))[0]["content"]


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<", "</", "{", "}", '"', "\\"]
FRAGMENTS += [" ", "\n", ";", "a", "马", "🐎", OSLO, BARE_TIME, tagged(OSLO), tagged(TIME), tagged(OSLO[:-2])]


def test_however_the_output_is_cut_the_deltas_add_up_to_the_whole_reply():
    variants = [{}, {"tools": None}, {"parallel_tool_calls": False}, {"stop": ["a马", "e}"]}]
    variants += [{"chat_template_kwargs": {"lead": "<think>"}}, {"tool_choice": "required"}]
    specs = [(model, spec(model, **fields)) for model in (TAGGED, BARE) for fields in variants]
    with_calls = with_reasoning = 0
    for seed in range(1500):
        rng = random.Random(seed)
        model, asked = specs[seed % len(specs)]
        text = rng.choice(["", "<think>a b</think>\n"])
        if asked.reply.forced:
            text += f"{tagged(OSLO)}\n{tagged(TIME)}" if model is TAGGED else BARE_OSLO
            text = text[: rng.randrange(2 * len(text))]
        else:
            text += "".join(rng.choices(FRAGMENTS, k=rng.randrange(7)))
        data, reason = text.encode(), rng.choice(["stop", "length"])
        cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(len(data) + 1)))
        tokens = [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]

        message, _ = expected = whole(model, asked, text, reason)
        assert add_up(streamed(model, asked, tokens, reason), forced=asked.reply.forced) == expected, seed
        with_calls += "tool_calls" in message
        with_reasoning += "reasoning_content" in message
        if message.keys() == {"role", "content", "refusal"} and "<think>" not in text and not asked.stops:
            assert message["content"] == (None if asked.reply.forced else text) or asked.reply.starts_thinking, seed
    assert with_calls > 150 and with_reasoning > 200


@pytest.mark.parametrize("text", [f"<|tool_call|>[{OSLO}, 3]", f"<|tool_call|>[{OSLO}", "<|tool_call|>[]"])
def test_a_list_that_is_not_all_calls_stays_content(text):
    message, reason = whole(LISTED, spec(LISTED), text)
    assert (message["content"], calls_of(message), reason) == (text, [], "stop")


def test_a_forced_list_of_calls_is_read_and_leaks_nothing_if_it_is_cut():
    forced, text = spec(LISTED, tool_choice="required"), f"<|tool_call|>[{OSLO}, {TIME}]"
    assert calls_of(whole(LISTED, forced, text)[0]) == [OSLO_CALL, TIME_CALL]
    assert {whole(LISTED, forced, text[:end], "length")[0]["content"] for end in range(1, len(text))} == {None}
