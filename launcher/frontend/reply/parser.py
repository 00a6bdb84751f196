"""A reply's syntax: an optional `<think>` span, then content and tool calls."""

import json
import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from launcher.frontend.reply.cursor import Cursor, Reading
from launcher.frontend.reply.formats import PLAIN_JSON, THINK_CLOSING, THINK_OPENING, CallFormat
from launcher.frontend.reply.parts import Part

_OUTSIDE_STRINGS = frozenset('{}[],:" \t\r\n0123456789+-.Etruefalsn')
_IN_NAMES = frozenset(string.ascii_letters + string.digits + "_.:-")
_TAGLESS = re.compile(r"[^<\[]*[^<\[\s]")  # Every tag starts with one of the two, and drops the spaces before it.
_INPUT = re.compile(r'\{\s*"input"\s*:\s*"((?:[^"\\]|\\[^u]|\\u\w{4})*)')

_Call = tuple[str, str]  # its name, and its arguments as JSON


@dataclass(frozen=True)
class ReplyRules:
    starts_thinking: bool = False  # The prompt ends with the opening tag.
    functions: frozenset[str] = frozenset()  # that may be called
    call_format: CallFormat = PLAIN_JSON
    forced: bool = False  # A grammar allows only calls, so any other text is a call that was cut short.
    parallel: bool = True
    custom: frozenset[str] = frozenset()  # those of `functions` that stand for custom tools
    strict: bool = False  # One of `functions` is strict, so a grammar holds any call once it has begun.

    @property
    def holds_calls(self) -> bool:
        """Then the reply needs a grammar, and nothing but calls follows a call."""
        return self.forced or self.strict

    @property
    def tags(self) -> list[str]:
        return [THINK_OPENING, THINK_CLOSING, *(self.call_format.tags if self.functions else ())]


class ReplyParser:
    def __init__(self, rules: ReplyRules) -> None:
        self._rules = rules
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._reading = self._reply()
        self._only_content_is_left = False
        self.whole_calls = 0
        self.ended = False  # The reply has all the calls that it may have.

    def push(self, text: str, *, is_last: bool) -> list[Part]:
        """Take more of the reply, and return the parts that have become certain."""
        if self._only_content_is_left:
            return [Part("content", text)]
        self._cursor.text += text
        self._cursor.is_complete = is_last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _reply(self) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.take_spaces()
        if (yield from cursor.skip(THINK_OPENING)) or self._rules.starts_thinking:
            yield from self._reasoning()
        else:
            cursor.at = 0
        if self._rules.functions:
            yield from self._content_and_calls()
        if not (self.ended or self._rules.forced):
            self._parts.append(Part("content", cursor.text[cursor.at :]))
            self._only_content_is_left = True

    def _reasoning(self) -> Reading[None]:
        """The spaces on both sides of each tag are dropped."""
        cursor, spaces = self._cursor, ""
        yield from cursor.take_spaces()
        while not (yield from cursor.skip(THINK_CLOSING)) and (character := (yield from cursor.take())):
            self._parts.append(Part("reasoning_content", spaces + character))
            yield from self._tagless("reasoning_content")
            spaces = yield from cursor.take_spaces()
        yield from cursor.take_spaces()

    def _tagless(self, kind: Literal["content", "reasoning_content"]) -> Reading[None]:
        """Pass on the text before a possible tag, in whole runs. Most tokens take only this quick path."""
        cursor = self._cursor
        while (yield from cursor.peek()) and (text := cursor.take_arrived(_TAGLESS)):
            self._parts.append(Part(kind, text))

    def _content_and_calls(self) -> Reading[None]:
        """The spaces before a call are dropped, and those after the last, if nothing follows."""
        cursor, rules = self._cursor, self._rules
        end_of_call, may_be_bare = None, rules.call_format.may_be_bare
        while not self.ended:
            start = cursor.at
            if (yield from self._calls(may_be_bare)):
                end_of_call = cursor.at
                continue
            if rules.forced:
                return
            cursor.at, may_be_bare = start, False
            spaces = yield from cursor.take_spaces()
            character = yield from cursor.take()
            if character or start != end_of_call:
                self._parts.append(Part("content", spaces + character))
            if not (character and rules.call_format.opening):
                return
            yield from self._tagless("content")

    def _calls(self, may_be_bare: bool) -> Reading[bool]:
        cursor, form = self._cursor, self._rules.call_format
        for filler in form.fillers:
            yield from cursor.skip_spaced(filler)
        is_tagged = False
        for opening in form.openings:
            is_tagged = is_tagged or (yield from cursor.skip_spaced(opening))
        if not (is_tagged or may_be_bare):
            return False
        return (yield from self._held_calls() if self._rules.holds_calls else self._free_calls(is_tagged))

    def _held_calls(self) -> Reading[bool]:
        """It reads to the reply's end. The grammar has checked what lies between the calls."""
        cursor = self._cursor
        yield from cursor.skip_spaced("[")
        if not (yield from self._held_call()):
            return False
        while (yield from cursor.peek()):
            if not (yield from self._held_call()):
                cursor.at += 1
        return True

    def _held_call(self) -> Reading[bool]:
        """A grammar holds this call, so it cannot turn out to be text. Its arguments are sent as they come."""
        start, index = self._cursor.at, self.whole_calls
        if not (name := (yield from self._head())):
            self._cursor.at = start
            return False
        if name in self._rules.custom:
            self._parts.append(Part("custom_name", name, index))
            characters: list[str] = []
            is_whole = yield from self._object(characters.append)
            self._parts.append(Part("input", _input_in("".join(characters)), index))
        else:
            self._parts.append(Part("name", name, index))
            is_whole = yield from self._object(lambda text: self._parts.append(Part("arguments", text, index)))
        if is_whole:
            self.whole_calls += 1
        return True

    def _head(self) -> Reading[str | None]:
        """Read up to the arguments of a call that starts with the name of a known function, and return that."""
        cursor, form = self._cursor, self._rules.call_format
        if (yield from cursor.skip_spaced("{")):
            yield from cursor.skip_spaced('"type"', ":", '"function"', ",")
            if not (yield from cursor.skip_spaced('"name"', ":", '"')):
                return None
            name, rest = (yield from self._word()), ['"', ",", f'"{form.arguments_key}"', ":"]
        elif form.arguments_tag:
            name, rest = (yield from self._word()), [form.arguments_tag]
            if (yield from cursor.skip(form.id_tag)):
                yield from self._word()
        else:
            return None
        if name not in self._rules.functions or not (yield from cursor.skip_spaced(*rest)):
            return None
        yield from cursor.take_spaces()
        return name if (yield from cursor.peek()) == "{" else None

    def _word(self) -> Reading[str]:
        cursor, start = self._cursor, self._cursor.at
        while (yield from cursor.peek()) in _IN_NAMES:
            cursor.at += 1
        return cursor.text[start : cursor.at]

    def _free_calls(self, is_tagged: bool) -> Reading[bool]:
        """Calls that no grammar holds. Nothing is sent until all have proved to be calls, as they may yet be text."""
        cursor, rules, form = self._cursor, self._rules, self._rules.call_format
        is_list, calls = (yield from cursor.skip_spaced("[")), list[_Call]()
        while not calls or (is_list and (yield from cursor.skip_spaced(","))):
            if not (call := (yield from self._free_call())):
                return False
            calls.append(call)
        if is_list and not (yield from cursor.skip_spaced("]")):
            return False
        if not is_tagged:  # JSON with prose after it is an example, not a call.
            end = cursor.at
            yield from cursor.take_spaces()
            if (yield from cursor.peek()) not in ("", "{", *(filler[0] for filler in form.fillers)):
                return False
            cursor.at = end
        elif form.closing and not (yield from cursor.skip_spaced(form.closing)):
            return False
        for index, (name, arguments) in enumerate(calls if rules.parallel else calls[:1], self.whole_calls):
            if name in rules.custom:
                self._parts += [Part("custom_name", name, index), Part("input", _input_in(arguments), index)]
            else:
                self._parts += [Part("name", name, index), Part("arguments", arguments, index)]
            self.whole_calls += 1
        # A format's list has all the calls. Left to go on, a small model makes up their results.
        self.ended = not rules.parallel or (is_list and form.is_list)
        return True

    def _free_call(self) -> Reading[_Call | None]:
        name, characters = None, list[str]()
        yield from self._cursor.take_spaces()
        if (yield from self._cursor.peek()) != "{" and not (name := (yield from self._head())):
            return None
        if not (yield from self._object(characters.append)):
            return None
        text = "".join(characters)
        return self._checked(f'{{"name": "{name}", "arguments": {text}}}' if name else text)

    def _object(self, emit: Callable[[str], None]) -> Reading[bool]:
        """Read to the brace that closes the next one. Give up at a character that JSON cannot have."""
        depth, in_string, escaped = 0, False, False
        while (character := (yield from self._cursor.take())) and (in_string or character in _OUTSIDE_STRINGS):
            emit(character)
            if character == '"' and not escaped:
                in_string = not in_string
            escaped = character == "\\" and not escaped
            if not in_string:
                if character == "{":
                    depth += 1
                elif character == "}":
                    depth -= 1
            if depth == 0:
                return True
        return False

    def _checked(self, text: str) -> _Call | None:
        """None unless this object is a call of a known function, and nothing more."""
        try:
            call = json.loads(text, strict=False)
            name = call.pop("name", None)
            arguments = call.pop("arguments" if "arguments" in call else "parameters", {})
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        if self._rules.call_format.id_tag:  # Its models number their calls.
            call.pop("id", None)
        is_known = isinstance(name, str) and name in self._rules.functions
        if not (is_known and isinstance(arguments, dict) and call in ({}, {"type": "function"})):
            return None
        if name not in self._rules.custom:
            return name, written.encode(errors="backslashreplace").decode()  # A lone surrogate gets its escape back.
        return (name, written) if arguments.keys() == {"input"} and isinstance(arguments["input"], str) else None


def _input_in(arguments: str) -> str:
    """The text in `{"input": "..."}`, or as much of it as was written."""
    found = _INPUT.match(arguments)
    text: str = json.loads(f'"{found[1]}"', strict=False) if found else ""
    return text.encode(errors="replace").decode()
