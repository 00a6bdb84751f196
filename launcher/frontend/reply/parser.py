"""A reply's syntax: an optional `<think>` span, then content and tool calls."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from launcher.frontend.reply.cursor import Cursor, Reading
from launcher.frontend.reply.formats import PLAIN_JSON, THINK_CLOSING, THINK_OPENING, CallFormat
from launcher.frontend.reply.parts import Part

_OUTSIDE_STRINGS = frozenset('{}[],:" \t\r\n0123456789+-.Etruefalsn')
_INPUT = re.compile(r'\{\s*"input"\s*:\s*"((?:[^"\\]|\\[^u]|\\u\w{4})*)')


@dataclass(frozen=True)
class ReplyRules:
    starts_thinking: bool = False  # The prompt ends with the opening tag.
    functions: frozenset[str] = frozenset()  # that may be called
    call_format: CallFormat = PLAIN_JSON
    forced: bool = (
        False  # A grammar makes the content nothing but valid calls, so other text is one that was cut short.
    )
    parallel: bool = True
    custom: frozenset[str] = frozenset()  # those of `functions` that stand for custom tools

    @property
    def tags(self) -> list[str]:
        call_tags = [self.call_format.opening, self.call_format.closing] if self.functions else []
        return [THINK_OPENING, THINK_CLOSING, *call_tags]


class ReplyParser:
    def __init__(self, rules: ReplyRules) -> None:
        self._rules = rules
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._reading = self._reply()
        self._only_content_is_left = False
        self.whole_calls = 0
        self.ended = False  # The reply may have one call, and has it.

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
            spaces = yield from cursor.take_spaces()
        yield from cursor.take_spaces()

    def _content_and_calls(self) -> Reading[None]:
        """The spaces before a call are dropped, and those after the last, if nothing follows."""
        cursor, rules = self._cursor, self._rules
        end_of_call = None
        while not self.ended:
            start = cursor.at
            if (yield from self._call()):
                end_of_call = cursor.at
                self.ended = not (rules.parallel or rules.forced)
                continue
            cursor.at = start
            spaces = yield from cursor.take_spaces()
            character = yield from cursor.take()
            if not rules.forced and (character or start != end_of_call):
                self._parts.append(Part("content", spaces + character))
            if not (character and rules.call_format.opening):
                return

    def _call(self) -> Reading[bool]:
        cursor, form = self._cursor, self._rules.call_format
        yield from cursor.take_spaces()
        for filler in form.fillers:
            yield from cursor.skip(filler)
            yield from cursor.take_spaces()
        for opening in (form.opening, *form.other_openings):
            if (yield from cursor.skip(opening)):
                break
        else:
            return False
        yield from cursor.take_spaces()
        if form.is_list:
            return (yield from cursor.skip("[")) and (yield from self._listed_calls())
        if (yield from cursor.peek()) != "{":
            return False
        return (yield from self._forced_call() if self._rules.forced else self._free_call())

    def _listed_calls(self) -> Reading[bool]:
        """From just inside the list. Free calls are held back until all of it has proved to be calls."""
        cursor, rules, held = self._cursor, self._rules, list[list[Part]]()
        while True:
            yield from cursor.take_spaces()
            characters: list[str] = []
            if (yield from cursor.peek()) != "{":
                return rules.forced
            if rules.forced:
                yield from self._forced_call()
            elif (yield from self._object(characters.append)) and (call := self._checked(characters, len(held))):
                held.append(call)
            else:
                return False
            yield from cursor.take_spaces()
            if not (yield from cursor.skip(",")):
                break
        if not (yield from cursor.skip("]")):
            return rules.forced
        for call in held if rules.parallel else held[:1]:
            self._parts += call
            self.whole_calls += 1
        return True

    def _forced_call(self) -> Reading[bool]:
        """It cannot turn out to be anything else, so its arguments are sent as they come."""
        cursor, start, index = self._cursor, self._cursor.at, self.whole_calls
        cursor.at += 1
        while (yield from cursor.peek()) != "{":
            if not (yield from cursor.take()):
                return False
        if (name := cursor.text[start : cursor.at].split('"')[3]) in self._rules.custom:
            self._parts.append(Part("custom_name", name, index))
            characters: list[str] = []
            self.whole_calls += yield from self._object(characters.append)
            self._parts.append(Part("input", _input_in("".join(characters)), index))
        else:
            self._parts.append(Part("name", name, index))
            self.whole_calls += yield from self._object(lambda text: self._parts.append(Part("arguments", text, index)))
        form = self._rules.call_format
        for _ in "}" if form.is_list else "}\n" + form.closing:
            yield from cursor.take()
        return True

    def _free_call(self) -> Reading[bool]:
        """It is held back until it has proved to be a call, since text that has been sent as one would be lost."""
        cursor, form = self._cursor, self._rules.call_format
        characters: list[str] = []
        if not ((yield from self._object(characters.append)) and (call := self._checked(characters))):
            return False
        end = cursor.at
        yield from cursor.take_spaces()
        if not form.closing:  # An object with prose after it is an example, not a call.
            if (yield from cursor.peek()) not in ("", "{", *(filler[0] for filler in form.fillers)):
                return False
            cursor.at = end
        elif not (yield from cursor.skip(form.closing)):
            return False
        self._parts += call
        self.whole_calls += 1
        return True

    def _object(self, emit: Callable[[str], None]) -> Reading[bool]:
        """Read to the brace that closes the next one. Give up at a character that JSON cannot have."""
        depth, in_string, escaped = 0, False, False
        while (character := (yield from self._cursor.take())) and (in_string or character in _OUTSIDE_STRINGS):
            emit(character)
            if character == '"' and not escaped:
                in_string = not in_string
            escaped = character == "\\" and not escaped
            if not in_string:
                depth += (character == "{") - (character == "}")
            if depth == 0:
                return True
        return False

    def _checked(self, characters: list[str], held_before: int = 0) -> list[Part] | None:
        """The call's parts, if this object is a call of a known function, and nothing more."""
        try:
            call = json.loads("".join(characters), strict=False)
            name = call.pop("name", None)
            arguments = call.pop("arguments" if "arguments" in call else "parameters", {})
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        is_known = isinstance(name, str) and name in self._rules.functions
        if not (is_known and isinstance(arguments, dict) and call in ({}, {"type": "function"})):
            return None
        index = self.whole_calls + held_before
        if name not in self._rules.custom:
            written = written.encode(errors="backslashreplace").decode()  # A lone surrogate gets its escape back.
            return [Part("name", name, index), Part("arguments", written, index)]
        if arguments.keys() != {"input"} or not isinstance(arguments["input"], str):
            return None
        return [Part("custom_name", name, index), Part("input", _input_in(written), index)]


def _input_in(arguments: str) -> str:
    """The text in `{"input": "..."}`, or as much of it as was written."""
    found = _INPUT.match(arguments)
    text: str = json.loads(f'"{found[1]}"', strict=False) if found else ""
    return text.encode(errors="replace").decode()
