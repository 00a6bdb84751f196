"""Lark rules for tool calls in a model's format."""

import json

from launcher.frontend.reply.formats import THINK_OPENING
from launcher.frontend.reply.parser import ReplyRules
from launcher.frontend.vocabulary import Vocabulary

ANY_TEXT = r"/(.|\n)*/"
_SPACE = r"/[\s\x1c-\x1f]/"  # as `str.isspace`, which the parser goes by


def tag_symbol(vocabulary: Vocabulary, tag: str) -> str:
    """llguidance never takes an added token for its text, so a tag that is one token is named by its id."""
    token_id = vocabulary.id_of(tag)
    return json.dumps(tag) if token_id is None else f"<[{token_id}]>"


class CallRules:
    """Each method defines `calls`. The rule `arguments0` is for the first of `names`, and so on."""

    def __init__(self, vocabulary: Vocabulary, rules: ReplyRules, names: list[str]) -> None:
        self._vocabulary, self._form, self._names = vocabulary, rules.call_format, names
        self._parallel = rules.parallel and self._form.parallel

    def alone(self) -> list[str]:
        return [f"calls: {self._tag(self._form.opening)} opened", *self._opened()]

    def after_any_text(self) -> list[str]:
        """Text ends wherever the parser would see a call begin, so no call escapes its schema."""
        form, lines = self._form, self._opened()
        branches = ["TEXT?"]
        not_text = [f"{_SPACE}* {json.dumps(THINK_OPENING)}"]  # what it cannot start with
        if form.may_be_bare:
            lines += self._bare()
            branches += [" ".join([*(f"{token}?" for token in self._tokens(form.fillers)), "bare"])]
            lead = " | ".join([_SPACE, *map(json.dumps, form.fillers), '"["'])
            not_text.append(f"({lead})* TO_NAME ({' | '.join(json.dumps(json.dumps(name)) for name in self._names)})")
        lines.append(f"STARTS_AS_TEXT: ~(({' | '.join(not_text)}) {ANY_TEXT}) & {ANY_TEXT}")
        if form.openings:  # A model can also spell out a tag that has a token.
            lines.append(f"TO_OPENING: {ANY_TEXT} ({' | '.join(map(json.dumps, form.openings))})")
            lines.append("spelled[lazy]: STARTS_AS_TEXT & TO_OPENING")
            lines.append(rf"TEXT: STARTS_AS_TEXT & ~(TO_OPENING {ANY_TEXT}) & /(.|\n)+/")
            branches += ["spelled opened", *(f"TEXT? {token} opened" for token in self._tokens(form.openings))]
        else:
            lines.append(r"TEXT: STARTS_AS_TEXT & /(.|\n)+/")
        return [f"calls: {' | '.join(branches)}", *lines]

    def _opened(self) -> list[str]:
        """`opened` is all that follows the first opening tag."""
        form, closing = self._form, self._tag(self._form.closing)
        if form.is_json:
            calls = [f'{json.dumps(form.head(name))} arguments{index} "}}"' for index, name in enumerate(self._names)]
        else:
            tag = self._tag(form.arguments_tag)
            calls = [f"{json.dumps(name)} {tag} arguments{index}" for index, name in enumerate(self._names)]
        if form.is_list:
            opened = f'" "? "[" call {self._rest_of_list()} {closing}'
        else:
            padding = json.dumps(form.padding) if form.padding else ""
            one = f"{padding} call {padding} {closing}"
            opened = f"{one} ({padding} {self._tag(form.opening)} {one})*" if self._parallel else one
        return [f"opened: {opened}", f"call: {' | '.join(calls)}"]

    def _bare(self) -> list[str]:
        """A bare call begins with its name. Up to there it may be text, so all before its arguments is one lexeme."""
        kind, key = _spaced('"type"', ":", '"function"', ","), _spaced('"name"', ":")
        lines, branches = [f"TO_NAME: {_spaced('{')} ({kind})? {key} {_SPACE}*"], []
        for index, name in enumerate(self._names):
            head = "TO_NAME " + json.dumps(f'"{name}", "{self._form.arguments_key}": ')
            lines += [f"HEAD{index}: {head}", f"LIST_HEAD{index}: {_spaced('[')} {head}"]
            branches += [f'HEAD{index} arguments{index} "}}"', f'LIST_HEAD{index} arguments{index} "}}" rest_of_list']
        return [*lines, f"bare: {' | '.join(branches)}", f"rest_of_list: {self._rest_of_list()}"]

    def _rest_of_list(self) -> str:
        return '(", " call)* "]"' if self._parallel else '"]"'

    def _tag(self, tag: str) -> str:
        return tag_symbol(self._vocabulary, tag) if tag else ""

    def _tokens(self, tags: tuple[str, ...]) -> list[str]:
        """The symbols of those tags that are added tokens."""
        return [self._tag(tag) for tag in tags if len(tag) > 1 and self._vocabulary.id_of(tag) is not None]


def _spaced(*words: str) -> str:
    return " ".join(f"{_SPACE}* {json.dumps(word)}" for word in words)
