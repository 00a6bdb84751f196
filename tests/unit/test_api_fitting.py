"""Whatever a chat template skips or refuses, the model sees the whole conversation."""

import json
import random
import re

import pytest

from launcher.frontend.dialects.completions.messages import Message
from launcher.frontend.errors import ApiError
from launcher.frontend.prompt.fitting import write_prompt
from launcher.frontend.prompt.template import ChatTemplate
from tests.chats import BARE_TEMPLATE, TAGGED_TEMPLATE, TOOLS


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


TURN = "[{{ m.role }}:{{ m.content }}]"
NO_TOOL_ROLE = each_message("{% if m.role != 'tool' %}" + TURN + "{% endif %}")
CALLS_IF_NULL = each_message(
    "{% if m.content is none %}{% for c in m.tool_calls %}<{{ c.function.name + c.function.arguments }}>{% endfor %}"
    "{% else %}" + TURN + "{% endif %}"
)
FIRST_CALL = each_message(
    "{% if m.tool_calls %}<{{ m.tool_calls[0].function | tojson }}>{% else %}" + TURN + "{% endif %}"
)
ONLY_PARTS = each_message("[{% for p in m.content %}{{ '@' if p.type == 'image' else p.text }}{% endfor %}]")
TURNS_BUT_SYSTEM = each_message("{% if m.role != 'system' %}" + TURN + "{% endif %}")
FIRST_SYSTEM = "{% if messages[0].role == 'system' %}({{ messages[0].content }}){% endif %}" + TURNS_BUT_SYSTEM
LAST_MESSAGE = "{{ messages[-1].content }}"
ALTERNATING = each_message(
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}" + TURN
)


def say(role, content):
    return {"role": role, "content": content}


def calling(*cities, content=None):
    calls = [{"id": city, "function": {"name": "f", "arguments": json.dumps({"city": city})}} for city in cities]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(city, content):
    return {"role": "tool", "tool_call_id": city, "content": content}


def prompt(source, messages, tools=(), takes_images=False):
    template = source if isinstance(source, ChatTemplate) else ChatTemplate(source, {})
    messages = [Message.model_validate(each).neutral("messages").for_template() for each in messages]
    return write_prompt(template, messages, list(tools), {}, takes_images=takes_images)


ASK, RULE = say("user", "Q"), say("system", "S")
ROUND = [ASK, calling("Oslo"), result("Oslo", "rain")]
IN_PROSE = '[user:Q][assistant:I called f with {"city": "Oslo"}.][user:The tool returned: rain]'


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (NO_TOOL_ROLE, ROUND, IN_PROSE),
        (NO_TOOL_ROLE, [*ROUND[:2], result("Oslo", "")], IN_PROSE.replace("rain", "")),
        (ALTERNATING, [*ROUND, say("user", "So?")], IN_PROSE.replace("rain", "rain\n\nSo?")),
        (CALLS_IF_NULL, ROUND, '[user:Q]<f{"city": "Oslo"}>[tool:rain]'),
        (CALLS_IF_NULL, [ASK, calling("Oslo", content="Wait.")], '[user:Q][assistant:Wait.]<f{"city": "Oslo"}>'),
        (FIRST_SYSTEM, [RULE, ASK, say("developer", "D")], "(S\n\nD)[user:Q]"),
        (TURNS_BUT_SYSTEM, [RULE, ASK], "[user:S\n\nQ]"),
        (LAST_MESSAGE, [ASK], "Q"),
        (LAST_MESSAGE, [ASK, say("assistant", "A"), ASK], "User: Q\n\nAssistant: A\n\nUser: Q"),
        (ONLY_PARTS, [RULE, ASK], "[S][Q]"),
        (each_message("{{ m.content.split('</think>')[-1] }}"), [ASK, say("assistant", "Hm</think>A")], "QA"),
        (each_message("{{ m.content | upper | trim }}"), [say("user", " q "), say("assistant", "a")], "QA"),
    ],
)
def test_a_conversation_is_changed_no_more_than_its_template_needs(source, messages, expected):
    assert prompt(source, messages) == expected


def test_arguments_and_parts_are_never_printed_as_python():
    source = each_message("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}")
    assert prompt(source, ROUND, takes_images=True) == 'Q{"city": "Oslo"}rain'


def test_ids_get_the_length_that_a_template_demands():
    source = each_message(
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}"
        "{{ raise_exception('9') if c.id | length != 9 else c.id }}{% endfor %}{{ m.tool_call_id }}"
    )
    assert re.fullmatch(r'Q\{"city": "Oslo"\}(\w{9})rain\1', prompt(source, ROUND))


def test_a_function_needs_no_description_even_if_the_template_does():
    tools = (
        "{% for t in tools %}{{ t.function.name + t.function.description + t.function.parameters.type }} {% endfor %}"
    )
    assert prompt(tools + LAST_MESSAGE, [ASK], TOOLS) == "weatherobject timeobject Q"


def test_a_template_that_always_lists_tools_serves_a_chat_with_none():
    assert prompt("({% for t in tools %}{{ t.function.name }}{% endfor %})" + LAST_MESSAGE, [ASK]) == "()Q"
    assert prompt("{{ tools is none }}" + LAST_MESSAGE, [ASK]) == "TrueQ", "any other gets null, as in transformers"


@pytest.mark.parametrize("place", range(3))
def test_a_tool_that_the_template_fails_on_is_named(place):
    source = (
        "{% macro spell(type) %}{% if type != 'object' %}{% for t in type %}{{ spell(t) }}{% endfor %}{% endif %}"
        "{% endmacro %}{% for t in tools %}{{ t.function.name }}{{ spell(t.function.parameters.type) }}{% endfor %}"
        + ALTERNATING
    )
    nullable = {"type": "function", "function": {"name": "odd", "parameters": {"type": ["object", "null"]}}}
    for messages in ([ASK], ROUND):
        with pytest.raises(ApiError, match=r"'tools'.*'odd' \(maximum recursion.*anyOf.*--chat-template"):
            prompt(source, messages, [*TOOLS[:place], nullable, *TOOLS[place:]])
    with pytest.raises(ApiError, match=r"'messages'.*Roles must alternate"):
        prompt(source, [ASK, ASK], TOOLS)


def test_a_results_image_stays_in_its_place():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    source = ONLY_PARTS.replace("in messages", "in messages if m.role != 'tool'")
    messages = [say("user", [image, {"type": "text", "text": "Q"}]), say("assistant", "A"), result("a", [image])]
    assert prompt(source, messages, takes_images=True) == "[@Q][A][The tool returned: @]"


def test_what_no_rewriting_can_show_is_refused():
    with pytest.raises(ApiError, match=r"messages\[1\].*leaves it out.*--chat-template"):
        prompt(each_message("{{ m.content[:60] }}"), [ASK, say("user", "long " * 50)])
    with pytest.raises(ApiError, match="Roles must alternate"):
        prompt(ALTERNATING, [ASK, ASK])


@pytest.mark.parametrize(
    "source",
    [TAGGED_TEMPLATE, BARE_TEMPLATE, NO_TOOL_ROLE, CALLS_IF_NULL, FIRST_CALL, ONLY_PARTS, FIRST_SYSTEM, LAST_MESSAGE],
    ids=range(8),
)
def test_any_conversation_is_shown_whole_and_once(source):
    template = ChatTemplate(source, {})
    for seed in range(60):
        rng, messages = random.Random(seed), []
        for index in range(rng.randint(1, 8)):
            role = rng.choice(["system", "developer", "user", "assistant", "tool", "call"])
            cities = [f"w{index}c{number}_" for number in range(rng.randint(1, 3))]
            text = f"w{index}_"
            messages.append(calling(*cities, content=rng.choice([None, text])) if role == "call" else say(role, text))
        words = re.compile(r"w\d\w*?_")
        shown = prompt(template, messages)
        assert sorted(words.findall(shown)) == sorted(set(words.findall(json.dumps(messages)))), seed
        assert not re.search(r"\d{9}", shown), "no mark reaches the model"
