"""Each format of tool calls: what is read, what a grammar allows, and what the next turn's prompt holds."""

import json
import random
from functools import cache
from types import SimpleNamespace

import jsonschema
import pytest

from launcher.frontend.errors import ApiError
from launcher.frontend.prompt.fitting import write_prompt
from launcher.frontend.prompt.grammar.build import build_grammar
from launcher.frontend.prompt.template import ChatTemplate
from launcher.frontend.prompt.tool_fields import Function
from launcher.frontend.reply.formats import FORMATS, choose_format
from launcher.frontend.reply.parser import ReplyParser, ReplyRules
from launcher.frontend.reply.parts import Part, joined
from launcher.frontend.vocabulary import Vocabulary
from tests.chats import WORD, record
from tests.unit.test_grammar import TOKENIZER_JSON
from worker.matcher import Compiler, GrammarError

WEATHER = Function(name="weather", parameters=record(city=WORD), strict=True)
FUNCTIONS = {"tools[0]": WEATHER, "tools[1]": Function(name="time", parameters=record(zone=WORD))}
OSLO, TIME = ("weather", {"city": "Oslo"}), ("time", {"zone": "UTC"})
OSLO_JSON, TIME_JSON = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in (OSLO, TIME))
TAGS = ["<think>", "</think>", "<|python_tag|>", *sorted({tag for form in FORMATS.values() for tag in form.tags})]
END = 2

every_format = pytest.mark.parametrize("name", FORMATS)
either_tokenizer = pytest.mark.parametrize("has_tags", [False, True])


def rules_of(name, **rules):
    return ReplyRules(functions=frozenset(["weather", "time"]), call_format=FORMATS[name], **rules)


def read(rules, pieces):
    """The content and the calls."""
    parser = ReplyParser(rules)
    parts = [part for piece in pieces for part in parser.push(piece, is_last=False)] + parser.push("", is_last=True)
    parts = joined([part for part in parts if part.text])
    names, arguments = ([part.text for part in parts if part.kind == kind] for kind in ("name", "arguments"))
    content = "".join(part.text for part in parts if part.kind == "content")
    return content, list(zip(names, map(json.loads, arguments), strict=True))


@cache
def tokenizer(has_tags):
    saved = json.loads(TOKENIZER_JSON)
    for token_id, tag in enumerate(TAGS if has_tags else [], 384):
        saved["added_tokens"].append(saved["added_tokens"][0] | {"id": token_id, "content": tag})
    return Vocabulary(json.dumps(saved)), Compiler(json.dumps(saved), 400)


def grammar_test(rules, has_tags):
    return allowed_by(build_grammar(tokenizer(has_tags)[0], None, FUNCTIONS, rules, may_think=False), has_tags)


def allowed_by(grammar, has_tags):
    """A test of whether the grammar allows these pieces, each tokenized by itself, as a whole reply."""
    vocabulary, compiler = tokenizer(has_tags)
    start = compiler.compile(grammar.serialized)

    def allows(*pieces):
        matcher = start.copy()
        try:
            for piece in pieces:
                for token in vocabulary.encode(piece, add_special_tokens=False).ids:
                    matcher.consume(token)
            return matcher.allowed([END])[END]
        except GrammarError:
            return False

    return allows


@pytest.mark.parametrize(
    ("flag", "source", "name"),
    [
        ("hermes", "", "qwen"),
        ("llama3_json", "", "llama3"),
        (None, '[TOOL_CALLS] "parameters"', "mistral"),
        (None, "[TOOL_CALLS] [ARGS]", "mistral_v11"),
        ("mistral", "[TOOL_CALLS] [ARGS]", "mistral_v11"),
        ("mistral", "", "mistral"),
    ],
)
def test_names_and_signs(flag, source, name):
    assert choose_format(flag, SimpleNamespace(source=source, takes_tools=True)) is FORMATS[name]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("smollm2", f"<tool_call>[{OSLO_JSON}, {TIME_JSON}]</tool_call>", "", [OSLO, TIME]),
        ("smollm2", f"Wait. <tool_call>{OSLO_JSON}</tool_call>", "Wait.", [OSLO]),
        ("smollm2", f"<tool_call>[{OSLO_JSON}]</tool_call>\nIt is sunny.", "", [OSLO]),
        ("smollm2", f"<tool_call>{OSLO_JSON}</tool_call><tool_call>{TIME_JSON}</tool_call>", "", [OSLO, TIME]),
        ("qwen", f"<tool_call>\n[{OSLO_JSON},\n{TIME_JSON}]\n</tool_call>", "", [OSLO, TIME]),
        ("llama3", f"[{OSLO_JSON}, {TIME_JSON}]", "", [OSLO, TIME]),
        ("granite", '<tool_call>[{"arguments": {"city": "Oslo"}, "name": "weather"}]', "", [OSLO]),
        ("granite", OSLO_JSON, "", [OSLO]),
        ("mistral", f'[TOOL_CALLS] [{OSLO_JSON[:-1]}, "id": "a1b2c3d4e"}}, {TIME_JSON}]', "", [OSLO, TIME]),
        ("mistral", 'See [1].[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}', "See [1].", [OSLO]),
        *[("smollm2", text, text, []) for text in ("<tool_call>[]</tool_call>", f"Try {OSLO_JSON}", "[1] Oslo")],
        *[("granite", text, text, []) for text in (f"[{OSLO_JSON}] is a call", f"[{OSLO_JSON},]")],
        *[("mistral", text, text, []) for text in ("[TOOL_CALLS]other[ARGS]{}", '[TOOL_CALLS]time[ARGS]{"a"}')],
    ],
)
def test_what_models_write(name, text, content, calls):
    assert read(rules_of(name), [text]) == read(rules_of(name), text) == (content, calls)


@every_format
@either_tokenizer
def test_what_is_written_is_read_back_and_allowed(name, has_tags):
    form = FORMATS[name]
    calls = [OSLO, TIME] if form.parallel else [OSLO]
    assert read(rules_of(name), form.write(calls, held=False)) == ("", calls)
    for rule in ("forced", "strict"):
        rules, text = rules_of(name, **{rule: True}), form.write(calls, held=True)
        assert read(rules, text) == ("", calls) and grammar_test(rules, has_tags)(text)
        only_one = grammar_test(rules_of(name, parallel=False, **{rule: True}), has_tags)
        assert only_one(form.write([OSLO], held=True)) and not only_one(form.write([OSLO, TIME], held=True))


@every_format
@either_tokenizer
def test_under_auto_text_is_free_and_a_strict_call_is_held(name, has_tags):
    form, allows = FORMATS[name], grammar_test(rules_of(name, strict=True), has_tags)
    call, bad, lax = (form.write([each], held=True) for each in (OSLO, ("weather", {"town": 1}), ("time", {"a": [1]})))
    assert all(map(allows, ["", "No, a < b [1].\n", '{"name": "Bob"}', lax, f"<think>\nHm.</think>\n\n{call}"]))
    assert not any(map(allows, [bad, call[:-1], f"{call} Done.", f"<think>Hm.</think>{bad}"]))
    if form.opening:
        assert allows(f"Wait.\n{call}") and not allows(f"Wait.\n{bad}") and not allows(*bad)


@every_format
def test_a_strict_calls_arguments_are_sent_as_they_come(name):
    text, parser = FORMATS[name].write([OSLO], held=True), ReplyParser(rules_of(name, strict=True))
    sent = parser.push(text[: text.index("slo")], is_last=False)
    assert joined(sent) == [Part("name", "weather"), Part("arguments", '{"city": "O')]


@every_format
@either_tokenizer
def test_no_reply_that_the_grammar_allows_has_a_strict_call_outside_its_schema(name, has_tags):
    form, rules, rng = FORMATS[name], rules_of(name, strict=True), random.Random(0)
    allows, called = grammar_test(rules, has_tags), 0
    leads = ["", "", " ", "\n\x1c", "a ", ";", "<|python_tag|>", "<think>", "<think>a</think>\n", *form.openings]
    for _ in range(250):
        call = rng.choice([OSLO, ("weather", {"city": 1})])
        bare = f"{form.head(call[0])}{json.dumps(call[1])}}}"
        spellings = [form.write([call], held=held) for held in (False, True)]
        spellings += [bare, f"[ {bare}]", bare.replace(" ", ""), bare.replace("{", '{ "type":"function",', 1)]
        text = "".join([*rng.choices(leads, k=rng.randrange(3)), *rng.choices(spellings, k=rng.choice([1, 1, 2]))])
        if allows(text):
            content, calls = read(rules, text)
            assert (content, calls) == read(rules, [text])
            for _, arguments in calls:
                jsonschema.validate(arguments, WEATHER.parameters)
                called += 1
    assert called > 5


# Prompts

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
NO_TOOLS = TURNS + "{% if add_generation_prompt %}[assistant:{% endif %}"
TOOLS_BUT_NO_CALLS = "{{ tools | tojson }}" + NO_TOOLS
CALLS_BUT_NO_TOOLS = NO_TOOLS.replace("]", "{{ m.tool_calls | tojson if m.tool_calls }}]")


def say(role, text, *calls):
    made = [{"id": "a", "type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    return {"role": role, "content": [{"type": "text", "text": text}]} | ({"tool_calls": made} if calls else {})


def prompt(source, messages, name="smollm2", tools=(), **options):
    template = ChatTemplate(source, {})
    return write_prompt(template, messages, list(tools), {}, takes_images=False, call_format=FORMATS[name], **options)


def tool(**more):
    return {"type": "function", "function": {"name": "weather", "description": "Rain or shine"} | more}


@pytest.mark.parametrize(
    ("source", "name", "strict", "written"),
    [
        (NO_TOOLS, "smollm2", False, f"<tool_call>[{OSLO_JSON}]</tool_call>"),
        (CALLS_BUT_NO_TOOLS, "smollm2", False, f"<tool_call>[{OSLO_JSON}]</tool_call>"),
        (NO_TOOLS, "qwen", False, f"<tool_call>\n{OSLO_JSON}\n</tool_call>"),
        (TOOLS_BUT_NO_CALLS, "granite", False, '<tool_call>[{"arguments": {"city": "Oslo"}, "name": "weather"}]'),
        (TOOLS_BUT_NO_CALLS, "granite", True, f"<tool_call>[{OSLO_JSON}]"),
    ],
)
@pytest.mark.parametrize("system", [[], [say("system", "Be brief.")]])
def test_the_next_turn_starts_with_the_last_prompt_and_the_call_as_written(source, name, strict, written, system):
    asked, tools = [*system, say("user", "Oslo?")], [tool(strict=strict)]
    first = prompt(source, asked, name, tools)
    second = prompt(source, [*asked, say("assistant", "", OSLO), say("tool", "rain")], name, tools)
    assert second == f"{first}{written}][tool:rain][assistant:"
    assert first.count("Rain or shine") == 1 and first.count("[system:") == bool(system or source != TOOLS_BUT_NO_CALLS)


def test_tools_are_shown_even_if_the_template_only_mentions_them_or_has_no_system_role():
    for source in ("{% if tools %}{% endif %}" + TURNS, TURNS.replace("messages", "messages if m.role != 'system'")):
        text = prompt(source, [say("user", "Oslo?")], tools=[tool()])
        assert text.count("Rain or shine") == 1 and text.endswith("Oslo?]")


def test_a_prompt_may_have_no_generation_prompt_or_end_inside_the_last_message():
    messages = [say("user", "Q"), say("assistant", "It is ")]
    assert prompt(NO_TOOLS, messages, add_generation_prompt=False) == "[user:Q][assistant:It is ]"
    assert prompt(NO_TOOLS, messages, continue_final_message=True) == "[user:Q][assistant:It is "
    trimming = NO_TOOLS.replace("m.content", "m.content | trim")
    assert prompt(trimming, messages, continue_final_message=True) == "[user:Q][assistant:It is"
    assert prompt(NO_TOOLS, [say("user", "]"), say("assistant", "")], continue_final_message=True).endswith("tant:")
    with pytest.raises(ApiError, match=r"continue_final_message.*must end with text"):
        prompt(NO_TOOLS, [say("assistant", "", OSLO)], continue_final_message=True)
