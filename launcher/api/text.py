"""An answer's text, token by token: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from launcher.api.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Works on bytes, since the tokenizer's own stream cannot be flushed and takes quadratic time on invalid ones."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._decoder = _Utf8Decoder(errors="replace")

    def push(self, token_id: int) -> str:
        if token_id in self._vocabulary.special_ids:
            return ""
        return self._decoder.decode(self._vocabulary.bytes_of(token_id))

    def flush(self) -> str:
        """U+FFFD if the answer ended inside a character."""
        return self._decoder.decode(b"", final=True)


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
