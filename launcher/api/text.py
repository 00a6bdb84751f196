"""An answer's text, token by token: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from launcher.api.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Works on bytes, since the tokenizer's own stream cannot be flushed and takes quadratic time on invalid ones."""

    def __init__(self, vocabulary: Vocabulary, shown: Collection[int | None] = ()) -> None:
        """Special tokens have no text, but for those in `shown`."""
        self._shown = shown
        self._vocabulary = vocabulary
        self._decoder = _Utf8Decoder(errors="replace")

    def push(self, token_id: int) -> str:
        if token_id in self._vocabulary.special_ids and token_id not in self._shown:
            return ""
        return self._decoder.decode(self._vocabulary.bytes_of(token_id))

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


class StopFilter:
    """Passes text up to the first stop string to be completed, however the text is cut into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""  # the longest end of the text that a stop string starts with
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            self._held = ""
            return text[: min(matches)[1]]
        safe = min(_start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
