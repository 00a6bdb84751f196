"""One choice: its tokens go in, and the pieces that a client may see come out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ipc.sampling import Token
from launcher.frontend.order import Order
from launcher.frontend.reply.parser import ReplyParser
from launcher.frontend.reply.parts import Part, joined
from launcher.frontend.reply.text import Detokenizer, StopFilter, stops_of
from launcher.frontend.vocabulary import Vocabulary
from launcher.protocol.jobs import Output


@dataclass(slots=True)
class Piece:
    """A stretch of one choice: what a token adds to a stream, or the whole of an answer that is not streamed."""

    index: int
    is_first: bool
    parts: list[Part] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token starts in the choice's text
    finish_reason: str | None = None
    prompt_scores: Sequence[Token] = ()

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if part.kind == "content"])


class Choice:
    def __init__(self, index: int, vocabulary: Vocabulary, order: Order) -> None:
        self._order = order
        shown = vocabulary.special_ids
        if order.skip_special_tokens:
            shown = shown.intersection(map(vocabulary.id_of, order.reply.tags if order.reply else ()))
        self._detokenizer = Detokenizer(vocabulary, shown, drops_first_space=order.drops_first_space)
        self._stops = stops_of(vocabulary, tuple(order.stops), shown)
        self._stop_filter = StopFilter(self._stops.strings)
        self._parser = ReplyParser(order.reply) if order.reply else None
        self._length = len(order.echoes[index // order.n].text) if order.echoes else 0
        self._piece = Piece(index, is_first=True)
        self.num_tokens = 0
        self.cached_tokens = 0

    def add(self, output: Output) -> Piece | None:
        """Take the next token, and return the piece that it completes, if any."""
        piece = self._piece
        self.cached_tokens = output.cached_tokens
        if output.prompt_scores:
            piece.prompt_scores = output.prompt_scores
        if self._order.prompt_only:
            piece.finish_reason = "length"
            return piece
        self.num_tokens += 1
        piece.tokens.append(output.token)
        piece.offsets.append(self._length)
        self._parse(self._stops.without_stand_ins(self._text_of(output)))

        if not (piece.finish_reason or (piece.parts and self._order.stream)):
            return None
        piece.parts = joined(piece.parts)
        self._piece = Piece(piece.index, is_first=False)
        return piece

    def _text_of(self, output: Output) -> str:
        text = "" if output.finish_reason == "stop" else self._detokenizer.push(output.token.id)
        if output.finish_reason:
            text += self._detokenizer.flush()
        self._length += len(text)
        text = self._stop_filter.push(self._stops.stand_ins.get(output.token.id, "") + text)
        self._piece.finish_reason = "stop" if self._stop_filter.stopped else output.finish_reason
        return text + self._stop_filter.flush() if self._piece.finish_reason else text

    def _parse(self, text: str) -> None:
        piece, parser = self._piece, self._parser
        parts = parser.push(text, is_last=bool(piece.finish_reason)) if parser else [Part("content", text)]
        piece.parts += [part for part in parts if part.text]
        if parser and (parser.ended or (parser.whole_calls and piece.finish_reason == "stop")):
            piece.finish_reason = "tool_calls"
