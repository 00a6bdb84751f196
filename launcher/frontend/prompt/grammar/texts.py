"""Answers that are not JSON: one of some choices, a match of a regular expression, or a sentence of a grammar."""

import json
import re
from dataclasses import dataclass

from launcher.frontend.errors import invalid, printable

MAX_GRAMMAR_BYTES = 64 << 10
MAX_GBNF_RULES = 512  # Converting them takes quadratic time, and no helper process bounds it.
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.M)


@dataclass(frozen=True)
class TextGrammar:
    """An answer for `build_grammar`. Whether llguidance can follow it shows in the `GrammarChecker`."""

    field: str  # of the request
    lark: str


def from_choices(field: str, choices: list[str]) -> TextGrammar:
    if not choices:
        raise invalid(field, "it needs at least one choice")
    literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    _check_size(field, literals)
    return TextGrammar(field, f"start: CHOICE\nCHOICE: {literals}")


def from_regex(field: str, pattern: str) -> TextGrammar:
    """The whole answer matches it. `\\d` and `\\w` are ASCII."""
    from llguidance import regex_to_lark  # Only a process that meets a grammar pays for this.

    _check_size(field, pattern)
    return TextGrammar(field, f"start: /{regex_to_lark(pattern, 'dw')}/" if pattern else 'start: ""')


def from_grammar(field: str, text: str) -> TextGrammar:
    """`text` is GBNF, which vLLM calls EBNF and which starts at `root`, or Lark, which starts at `start`."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    _check_size(field, text)
    if not _GBNF_RULE.search(text):
        return TextGrammar(field, text)
    if text.count("::=") > MAX_GBNF_RULES:
        raise invalid(field, f"a GBNF grammar may have {MAX_GBNF_RULES} rules: write it in Lark", "schema_too_large")
    try:
        return TextGrammar(field, gbnf_to_lark(text))
    except RecursionError:
        raise invalid(field, "the grammar is nested too deeply", "schema_too_large") from None
    except Exception as error:  # The library raises nothing narrower.
        raise invalid(field, f"it is not valid GBNF: {printable(str(error), 200)}", "invalid_schema") from None


def _check_size(field: str, text: str) -> None:
    if (size := len(text.encode())) > MAX_GRAMMAR_BYTES:
        raise invalid(field, f"it takes {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}", "schema_too_large")
