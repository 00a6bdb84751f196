"""Ways to rewrite a conversation that a chat template cannot show whole. Each keeps the images in their order."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from launcher.frontend.fields import Json

CallWriter = Callable[[list[tuple[str, object]]], str]  # from names and arguments
SYSTEM_ROLES = ("system", "developer")


def _preambles_apart(messages: list[Json]) -> list[Json]:
    rewritten = []
    for message in messages:
        if "tool_calls" in message and _has_content(message):
            rewritten.append(_without_calls(message))
            message = {"role": "assistant", "content": [], "tool_calls": message["tool_calls"]}
        rewritten.append(message)
    return rewritten


def in_prose(calls: list[tuple[str, object]]) -> str:
    """For a chat that offers no tools. If earlier calls were shown as JSON, the model would answer with more JSON."""
    return "\n".join(f"I called {name} with {json.dumps(arguments, ensure_ascii=False)}." for name, arguments in calls)


def calls_as_text(write_calls: CallWriter, messages: list[Json]) -> list[Json]:
    rewritten: list[Json] = []
    follows_preamble = False
    for message in messages:
        if calls := message.get("tool_calls"):
            told = write_calls([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            said = [rewritten.pop(), message] if follows_preamble else [message]
            message = _without_calls(said[0]) | {"content": joined_parts([*said, {"content": [text_part(told)]}], "\n")}
        rewritten.append(message)
        follows_preamble = message["role"] == "assistant" and not calls
    return rewritten


def _results_as_user(messages: list[Json]) -> list[Json]:
    return _told_by_user(messages, ("tool",), "The tool returned: ")


def _one_system_first(messages: list[Json]) -> list[Json]:
    def moves(message: Json) -> bool:
        return message["role"] in SYSTEM_ROLES and not has_images(message["content"])

    system = {"role": "system", "content": joined_parts(list(filter(moves, messages)))}
    others = [message for message in messages if not moves(message)]
    return [system, *others] if _has_content(system) else others


def _system_as_user(messages: list[Json]) -> list[Json]:
    return _told_by_user(messages, SYSTEM_ROLES, "")


def _as_transcript(write_calls: CallWriter, messages: list[Json]) -> list[Json]:
    messages = calls_as_text(write_calls, messages)
    turns = [{"content": [text_part(f"{each['role'].title()}: "), *each["content"]]} for each in messages]
    return [{"role": "user", "content": joined_parts(turns)}]


def _told_by_user(messages: list[Json], roles: tuple[str, ...], lead: str) -> list[Json]:
    """Neighbouring turns of the user become one, since many templates want the roles to alternate."""
    runs: list[list[Json]] = []
    for message in messages:
        if message["role"] in roles:
            message = {"role": "user", "content": [text_part(lead), *message["content"]]}
        if message["role"] == "user" and runs and runs[-1][0]["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] | {"content": joined_parts(run)} for run in runs]


@dataclass(frozen=True)
class Step:
    rewrite: Callable[[list[Json]], list[Json]]
    mends: set[str]  # the kinds of place whose loss calls for it


def list_rewrites(write_calls: CallWriter) -> list[Step]:
    """From the mildest on. The last is not for a template that has refused the conversation."""
    return [
        Step(_preambles_apart, {"preamble", "call"}),
        Step(partial(calls_as_text, write_calls), {"preamble", "call"}),
        Step(_results_as_user, {"tool"}),
        Step(_one_system_first, {"system"}),
        Step(_system_as_user, {"system"}),
        Step(partial(_as_transcript, write_calls), {"system", "user", "assistant", "tool", "preamble", "call"}),
    ]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _without_calls(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def has_images(parts: list[Json]) -> bool:
    return any(part["type"] == "image" for part in parts)


def _has_content(message: Json) -> bool:
    return any(part != text_part("") for part in message["content"])


def joined_parts(messages: list[Json], separator: str = "\n\n") -> list[Json]:
    return [part for each in filter(_has_content, messages) for part in (text_part(separator), *each["content"])][1:]
