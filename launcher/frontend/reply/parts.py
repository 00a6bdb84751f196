"""A reply is a list of parts. A stream sends each as a delta, and a whole reply is their sum."""

from itertools import groupby
from typing import Literal, NamedTuple


class Part(NamedTuple):
    # A call's name comes whole, and first. A custom tool's call has an input where a function's has arguments.
    kind: Literal["content", "reasoning_content", "name", "arguments", "custom_name", "input"]
    text: str
    call: int = 0  # the index of the call that a name or arguments belong to


def joined(parts: list[Part]) -> list[Part]:
    """Make one part of each run of the same kind."""
    if len(parts) < 2:
        return parts
    runs = groupby(parts, lambda part: (part.kind, part.call))
    return [Part(kind, "".join(part.text for part in run), call) for (kind, call), run in runs]
