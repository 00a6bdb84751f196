"""Answers that are a choice, a match of a regular expression or a sentence of a grammar."""

import pytest

from launcher.frontend.errors import ApiError
from launcher.frontend.prompt.grammar.build import build_grammar
from launcher.frontend.prompt.grammar.texts import from_choices, from_grammar, from_regex
from launcher.frontend.reply.parser import ReplyRules
from tests.unit.test_call_formats import FUNCTIONS, OSLO, allowed_by, rules_of, tokenizer
from tests.unit.test_schema_helper import with_checker

VOCABULARY = tokenizer(False)[0]
GBNF = """
    root ::= "SELECT " column (", " column)*  # a comment
    column ::= "col_" [1-2]
"""
LARK = """
?start: sum
sum: NUMBER | sum "+" NUMBER | "(" sum ")"
NUMBER: /[0-9]+/
"""


def built(answer, functions=None, may_think=False):
    return build_grammar(VOCABULARY, answer, functions or {}, rules_of("qwen"), may_think=may_think)


@pytest.mark.parametrize(
    ("answer", "good", "bad"),
    [
        (from_choices("f", ["a", "ab", 'x"\\\n', "马 🐎"]), ["a", "ab", 'x"\\\n', "马 🐎"], ["", "b", "aab", " a"]),
        (from_choices("f", ["", "a"]), ["", "a"], ["aa"]),
        (from_regex("f", r"\w+@\w+\.com\n"), ["a1@b.com\n"], ["a@b.com", "é@b.com\n"]),
        (from_regex("f", "^\\d{2}/\\d\n?$"), ["12/3", "12/3\n"], ["1/3", "12/34"]),
        (from_regex("f", "(?i)(ab)*"), ["", "aBAb"], ["a"]),
        (from_regex("f", ""), [""], ["a"]),
        (from_grammar("f", GBNF), ["SELECT col_1, col_2"], ["SELECT col_3", "SELECT "]),
        (from_grammar("f", LARK), ["1", "(1+22)+3"], ["1+", "(1"]),
    ],
)
def test_an_answer_is_all_of_it(answer, good, bad):
    allows = allowed_by(built(answer), False)
    assert [text for text in good + bad if allows(text)] == good


def test_it_leaves_room_for_thought_and_for_calls():
    allows = allowed_by(built(from_choices("f", ["yes", "no"]), FUNCTIONS, may_think=True), False)
    assert allows("no") and allows("<think>Hm.</think>\n\nyes") and not allows("<think>Hm.</think>maybe")
    assert allows(rules_of("qwen").call_format.write([OSLO], held=True))


@pytest.mark.parametrize(
    ("build", "given", "words"),
    [
        (from_choices, [], "at least one"),
        (from_choices, ["a" * 70_000], "the limit is 65536"),
        (from_regex, "a" * 70_000, "the limit is 65536"),
        (from_grammar, "root ::= missing", "not valid GBNF: Rule 'missing' not found"),
        (from_grammar, "root ::= " + "(" * 5000, "nested too deeply"),
        (from_grammar, 'a ::= "a"\n' * 513, "512 rules"),
    ],
    ids=range(6),
)
def test_what_cannot_be_built_is_refused(build, given, words):
    with pytest.raises(ApiError, match=f"'guided'.*{words}"):
        build("guided", given)


def test_the_checker_names_the_field_of_what_cannot_be_followed():
    async def test(checker):
        await checker.check(built(from_grammar("guided", LARK), FUNCTIONS))
        await checker.check(
            build_grammar(VOCABULARY, None, FUNCTIONS, rules_of("granite", strict=True), may_think=True)
        )
        bad = [from_regex("guided", "("), from_regex("guided", "(?=a)b"), from_grammar("guided", "start: missing")]
        for answer in [*bad, from_grammar("guided", "")]:
            for functions in ({}, FUNCTIONS):
                with pytest.raises(ApiError) as raised:
                    await checker.check(built(answer, functions))
                assert "strict" not in str(raised.value)
                assert (raised.value.status, raised.value.param) == (400, "guided")
        with pytest.raises(ApiError, match=r"'guided'.*Invalid type"):
            await checker.check(
                build_grammar(VOCABULARY, {"type": "a"}, {}, ReplyRules(), may_think=False, field="guided")
            )

    with_checker(test)
