"""An answer's text, token by token: whole characters only, and nothing of a stop string."""

import codecs
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import accumulate

from launcher.frontend.vocabulary import Vocabulary

_SURROGATES = 2048
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Works on bytes, since the tokenizer's own stream cannot be flushed and takes quadratic time on invalid ones."""

    def __init__(self, vocabulary: Vocabulary, shown: Container[int] = (), *, drops_first_space: bool = False) -> None:
        """Special tokens have no text, but for those in `shown`."""
        self._shown = shown
        self._vocabulary = vocabulary
        self._decoder = _Utf8Decoder(errors="replace")
        self._dropped = b" " if drops_first_space else b""

    def push(self, token_id: int) -> str:
        if token_id in self._vocabulary.special_ids and token_id not in self._shown:
            return ""
        data = self._vocabulary.bytes_of(token_id)
        if self._dropped and data:
            data, self._dropped = data.removeprefix(self._dropped), b""
        return self._decoder.decode(data)

    def flush(self) -> str:
        """U+FFFD if the answer ended inside a character."""
        return self._decoder.decode(b"", final=True)


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]  # where each of the prompt's tokens starts in it


def echo_of(vocabulary: Vocabulary, token_ids: list[int], given: str | None) -> Echo:
    """Offsets are counted back from the end, since a tokenizer may put a token or a space before the `given` text."""
    detokenizer = Detokenizer(vocabulary, vocabulary.special_ids)
    pieces = [*map(detokenizer.push, token_ids), detokenizer.flush()]
    decoded = "".join(pieces)
    text = decoded if given is None else given
    starts = accumulate(map(len, pieces[:-2]), initial=len(text) - len(decoded))
    return Echo(text, [max(start, 0) for start in starts])


@dataclass(frozen=True)
class Stops:
    """Stop strings, which may name special tokens that have no text in the answer.

    While stop strings are sought, such a token is a stand-in: a lone surrogate, which no decoded text can hold.
    """

    strings: list[str]
    stand_ins: dict[int, str]  # by token id

    def without_stand_ins(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self.stand_ins else text


def stops_of(vocabulary: Vocabulary, strings: Sequence[str], shown: frozenset[int]) -> Stops:
    if not strings:
        return Stops([], {})
    hidden = {vocabulary.bytes_of(each).decode(errors="replace"): each for each in vocabulary.special_ids - shown}
    together = "\n".join(strings)  # Some models have thousands of special tokens, so each is sought only once.
    named = [text for text in hidden if text and text in together][:_SURROGATES]
    if not named:
        return Stops(list(strings), {})
    stand_ins = {hidden[text]: chr(0xD800 + rank) for rank, text in enumerate(named)}
    token = re.compile("|".join(map(re.escape, sorted(named, key=len, reverse=True))))
    # The strings themselves stay, since a model can also spell a token's text out.
    return Stops(
        [*strings, *(token.sub(lambda found: stand_ins[hidden[found[0]]], each) for each in strings)], stand_ins
    )


class StopFilter:
    """Passes text up to the first stop string to be completed, however the text is cut into pieces."""

    def __init__(self, stops: Sequence[str], *, includes_stop: bool = False) -> None:
        self._stops, self._includes_stop = stops, includes_stop
        self._held = ""  # the longest end of the text that a stop string starts with
        self.stopped = False
        self.matched = 0  # the index of the string that stopped it

    def push(self, text: str, may_stop: bool = True) -> str:
        """Unless it `may_stop`, a stop string that `text` completes is passed like other text."""
        if not self._stops:
            return text
        text, seen = self._held + text, len(self._held)
        matches = [
            (start + len(stop), start, index)
            for index, stop in enumerate(self._stops)
            if (start := text.find(stop, max(0, seen + 1 - len(stop)))) >= 0
        ]
        if matches and may_stop:
            self.stopped = True
            self._held = ""
            end, start, self.matched = min(matches)
            return text[: end if self._includes_stop else start]
        safe = min(_start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) + 1 - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
