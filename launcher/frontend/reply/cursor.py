"""Reading text that is still arriving.

A parser written over a `Cursor` is a generator, which yields when it has to wait. It sees one text, and never how that
was cut into tokens. So a stream's deltas add up to the whole reply by construction.
"""

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.is_complete = False
        self.at = 0  # A parser may set it back, to read the same text another way.

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.is_complete:
            yield
        return self.text[self.at : self.at + 1]

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        self.at += len(character)
        return character

    def take_spaces(self) -> Reading[str]:
        start = self.at
        while (yield from self.peek()).isspace():
            self.at += 1
        return self.text[start : self.at]

    def take_arrived(self, pattern: re.Pattern[str]) -> str:
        """What `pattern` matches of the text that is here. Only for a run that means the same however it is cut."""
        if not (found := pattern.match(self.text, self.at)):
            return ""
        self.at = found.end()
        return found[0]

    def skip_spaced(self, *words: str) -> Reading[bool]:
        """Pass all of `words` and the spaces before each, or nothing."""
        start = self.at
        for word in words:
            yield from self.take_spaces()
            if not (yield from self.skip(word)):
                self.at = start
                return False
        return True

    def skip(self, word: str) -> Reading[bool]:
        """Pass `word`, if it comes next."""
        start = self.at
        for letter in word:
            if (yield from self.take()) != letter:
                self.at = start
                return False
        return True
