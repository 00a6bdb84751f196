"""Marks on a conversation's texts and calls. Those missing from the rendered prompt show what a template left out."""

import re
import secrets
from dataclasses import dataclass

from launcher.frontend.fields import Json
from launcher.frontend.prompt.rewrites import SYSTEM_ROLES, text_part

MARK = f"{secrets.randbelow(10**18):018}"  # Digits pass through any filter, and no client can know these.
_MARKS = re.compile(MARK + r"(\d{8})")


@dataclass(frozen=True)
class _Place:
    index: int  # of its message
    kind: str  # the message's role, "call", or "preamble" for the text beside calls


def with_marks(messages: list[Json]) -> tuple[list[Json], list[_Place]]:
    """A copy of the messages with a numbered mark on each text and call, and the place of each mark.

    A mark goes at the end of its text, since templates cut the reasoning off the start of an earlier answer.
    """
    places: list[_Place] = []

    def mark(index: int, kind: str) -> str:
        places.append(_Place(index, kind))
        return f"{MARK}{len(places) - 1:08}"

    def marked_call(index: int, call: Json) -> Json:
        arguments, label = call["function"]["arguments"], mark(index, "call")
        arguments = arguments | {label: label} if isinstance(arguments, dict) else f"{arguments}{label}"
        return call | {"function": call["function"] | {"arguments": arguments}}

    def marked_message(index: int, message: Json) -> Json:
        role, calls = message["role"], message.get("tool_calls")
        kind = "system" if role in SYSTEM_ROLES else role
        if calls:
            kind = "preamble"
        parts = [
            text_part(part["text"] + mark(index, kind)) if part.get("text") else part for part in message["content"]
        ]
        if role == "tool" and parts == message["content"]:  # Even a result with no words tells that the call is over.
            parts.append(text_part(mark(index, kind)))
        marked_calls = {"tool_calls": [marked_call(index, call) for call in calls]} if calls else {}
        return message | {"content": parts} | marked_calls

    return [marked_message(index, message) for index, message in enumerate(messages)], places


def lost_places(prompt: str, places: list[_Place]) -> list[_Place]:
    shown = set(map(int, _MARKS.findall(prompt)))
    return [place for number, place in enumerate(places) if number not in shown]
