"""Drafts from a request's own text: what followed the last time that its latest tokens came in that order."""

from bisect import bisect_right
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from worker.sequence import Sequence

_LENGTHS = (1, 2, 3, 4, 6, 9, 14)  # of the matches that are looked for
_FIRST_ODDS = (0.1, 0.2, 0.35, 0.5, 0.7, 0.8, 0.9)  # that the token after a match of each length repeats too
_FIRST_ODDS_WEIGHT = 2  # as so many observations
_MEMORY = 0.95  # An observation's weight is multiplied by this at each later one.
_LETTERS = 0x110000


@dataclass
class _Search:
    text: str = ""  # a letter for each token, as strings are searched fastest
    right: list[float] = field(default_factory=lambda: [0.0] * len(_LENGTHS))
    tried: list[float] = field(default_factory=lambda: [0.0] * len(_LENGTHS))
    source: int = 0  # where the tokens after the last match begin
    length: int = 0  # of that match, or 0 if there was none

    def learn(self, tokens: list[int]) -> None:
        """Update the odds from the tokens since the last match. It needs no draft, so it goes on without any."""
        for ahead, token in enumerate(tokens[len(self.text) :] if self.length else ()):
            kind = _kind(self.length + ahead)
            self.right[kind] *= _MEMORY
            self.tried[kind] = _MEMORY * self.tried[kind] + 1
            if token != tokens[self.source + ahead]:
                return
            self.right[kind] += 1

    def match(self, tokens: list[int]) -> None:
        text = self.text = self.text + "".join(chr(token % _LETTERS) for token in tokens[len(self.text) :])
        self.length, end = 0, len(text) - 1
        for length in _LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                return
            self.length, self.source = length, start + length
            end = self.source  # A longer match ends no later than the last shorter one.

    def odds(self, length: int) -> float:
        kind = _kind(length)
        return (self.right[kind] + _FIRST_ODDS_WEIGHT * _FIRST_ODDS[kind]) / (self.tried[kind] + _FIRST_ODDS_WEIGHT)


class NgramDrafter:
    token_seconds = 0.0

    def __init__(self) -> None:
        self._searches: WeakKeyDictionary[Sequence, _Search] = WeakKeyDictionary()

    def odds(self, sequence: Sequence, most: int) -> list[float]:
        if not (search := self._searches.get(sequence)):
            search = self._searches[sequence] = _Search()
        search.learn(sequence.tokens)
        search.match(sequence.tokens)
        return [search.odds(search.length + ahead) for ahead in range(most)] if search.length else []

    def draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """A draft that reaches the end of the text goes on with its own beginning, as a repetition does."""
        drafts = {}
        for sequence, count in wanted.items():
            source = self._searches[sequence].source
            drafts[sequence] = (sequence.tokens[source : source + count] * count)[:count]
        return drafts


def _kind(length: int) -> int:
    """The index of the longest of `_LENGTHS` that a match of this length reaches."""
    return bisect_right(_LENGTHS, length) - 1
