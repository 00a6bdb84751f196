"""One choice: its tokens go in, and the deltas that a client may see come out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ipc.sampling import Token
from launcher.frontend.reply.parser import ReplyParser
from launcher.frontend.reply.parts import Part, joined
from launcher.frontend.reply.text import Detokenizer, StopFilter, Stops, stops_of
from launcher.frontend.spec import RequestSpec
from launcher.frontend.vocabulary import Vocabulary
from launcher.protocol.jobs import Output


@dataclass(slots=True)
class Delta:
    """A stretch of one choice: what a token adds to a stream, or the whole of an answer that is not streamed."""

    index: int
    is_first: bool
    parts: list[Part] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token starts in the choice's text
    finish_reason: str | None = None
    prompt_scores: Sequence[Token] = ()
    stop_string: str | None = None  # that ended the choice

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if part.kind == "content"])


@dataclass(frozen=True)
class Usage:
    """A request's tokens."""

    prompt: int
    cached: int  # those of the prompt that no worker had to compute
    generated: int
    reasoning: int = 0  # those of the generated ones up to the last that added to reasoning


class Choice:
    def __init__(self, index: int, spec: RequestSpec, detokenizer: Detokenizer, stops: Stops) -> None:
        self._spec, self._detokenizer, self._stops = spec, detokenizer, stops
        self._stop_filter = StopFilter(self._stops.strings, includes_stop=spec.includes_stop)
        self._min_tokens = spec.jobs[index].sampling.min_tokens
        self._parser = ReplyParser(spec.reply) if spec.reply else None
        self._length = len(spec.echoes[index // spec.n].text) if spec.echoes else 0
        self._delta = Delta(index, is_first=True)
        self.num_tokens = 0
        self.reasoning_tokens = 0
        self.cached_tokens = 0

    def add(self, output: Output) -> Delta | None:
        """Take the next token, and return the delta that it completes, if any."""
        delta = self._delta
        self.cached_tokens = output.cached_tokens
        if output.prompt_scores:
            delta.prompt_scores = output.prompt_scores
        if self._spec.prompt_only:
            delta.finish_reason = "length"
            return delta
        self.num_tokens += 1
        delta.tokens.append(output.token)
        delta.offsets.append(self._length)
        self._parse(self._stops.without_stand_ins(self._text_of(output)))

        if not (delta.finish_reason or (delta.parts and self._spec.stream)):
            return None
        delta.parts = joined(delta.parts)
        self._delta = Delta(delta.index, is_first=False)
        return delta

    def _text_of(self, output: Output) -> str:
        is_left_out = output.finish_reason == "stop" and not self._spec.includes_stop
        text = "" if is_left_out else self._detokenizer.push(output.token.id)
        if output.finish_reason:
            text += self._detokenizer.flush()
        self._length += len(text)
        may_stop = self.num_tokens > self._min_tokens
        text = self._stop_filter.push(self._stops.stand_ins.get(output.token.id, "") + text, may_stop)
        self._delta.finish_reason = output.finish_reason
        if self._stop_filter.stopped:
            given = self._spec.stops  # The filter has these, and then perhaps each again with stand-ins.
            self._delta.finish_reason, self._delta.stop_string = "stop", given[self._stop_filter.matched % len(given)]
        return text + self._stop_filter.flush() if self._delta.finish_reason else text

    def _parse(self, text: str) -> None:
        delta, parser = self._delta, self._parser
        parts = parser.push(text, is_last=bool(delta.finish_reason)) if parser else [Part("content", text)]
        delta.parts += [part for part in parts if part.text]
        if parts and parts[0].kind == "reasoning_content":
            self.reasoning_tokens = self.num_tokens
        if parser and (parser.ended or (parser.whole_calls and delta.finish_reason == "stop")):
            delta.finish_reason = "tool_calls"


def make_choices(vocabulary: Vocabulary, spec: RequestSpec) -> list[Choice]:
    """One for each of the request's jobs."""
    shown = vocabulary.special_ids
    if spec.skip_special_tokens:
        shown = shown.intersection(map(vocabulary.id_of, spec.reply.tags if spec.reply else ()))
    stops = stops_of(vocabulary, spec.stops, shown)
    return [
        Choice(index, spec, Detokenizer(vocabulary, shown, drops_first_space=spec.drops_first_space), stops)
        for index in range(len(spec.jobs))
    ]
