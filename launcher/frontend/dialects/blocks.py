"""A reply as a list of blocks, which is how the Responses and Messages APIs both see it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from io import StringIO
from typing import Literal

from launcher.frontend.dialects.exchange import Formatter, to_json
from launcher.frontend.reply.choice import Delta, Usage
from launcher.frontend.reply.parts import Part

BlockKind = Literal["reasoning", "text", "call", "custom_call"]

# By the kind of part that begins a block: the block's kind, and the kind of part that adds to its text.
_BEGINNINGS: dict[str, tuple[BlockKind, str]] = {
    "reasoning_content": ("reasoning", "reasoning_content"),
    "content": ("text", "content"),
    "name": ("call", "arguments"),
    "custom_name": ("custom_call", "input"),
}


@dataclass
class Block:
    """A run of reasoning or of text, or one call, whose text is its arguments."""

    kind: BlockKind
    index: int
    beginning: Part  # For a call, it has the name and the number.
    written: StringIO = field(default_factory=lambda: StringIO(newline=""))
    state: Literal["open", "whole", "cut"] = "open"

    @property
    def text(self) -> str:
        return self.written.getvalue()


class BlockFormatter(Formatter):
    """For a request with one choice. A whole reply is made from the same blocks as a stream, so the two agree."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._extended_by = ""  # the kind of part that adds to the last block
        self._finish_reason: str | None = None
        self._stop_string: str | None = None

    def whole(self, deltas: Iterable[Delta], usage: Usage) -> Iterator[str]:
        for delta in deltas:
            self.events(delta)
        yield self._reply(usage)

    def events(self, delta: Delta) -> list[str]:
        events = []
        for part in delta.parts:
            if part.kind != self._extended_by:
                events += self._begin(part)
            if part.kind == self._extended_by:
                self._blocks[-1].written.write(part.text)
                events.append(self._text_event(part.text))
        if delta.finish_reason:
            self._finish_reason, self._stop_string = delta.finish_reason, delta.stop_string
            if not self._blocks:  # Many clients read the first block without looking.
                events += self._begin(Part("content", ""))
            events.append(self._close("cut" if delta.finish_reason == "length" else "whole"))
        return events

    def _begin(self, part: Part) -> list[str]:
        closing = [self._close("whole")] if self._blocks else []
        kind, self._extended_by = _BEGINNINGS[part.kind]
        self._blocks.append(block := Block(kind, len(self._blocks), part))
        return [*closing, self._block_start(block)]

    def _close(self, state: Literal["whole", "cut"]) -> str:
        self._blocks[-1].state = state
        return self._block_end(self._blocks[-1])

    @abstractmethod
    def _reply(self, usage: Usage) -> str:
        """The JSON of a reply that has ended."""

    @abstractmethod
    def _block_start(self, block: Block) -> str: ...

    @abstractmethod
    def _text_event(self, text: str) -> str:
        """The event that adds text to the last block. It runs for each token, so `_block_start` prepares the rest."""

    @abstractmethod
    def _block_end(self, block: Block) -> str: ...


def named_event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"
