"""Fits a conversation to a chat template, so that the prompt holds all of it.

A template skips in silence whatever it has no branch for. So a copy of the conversation, with a mark on each text and
each call, is rendered first. While marks are lost, the conversation is rewritten in plainer terms and tried again.
A conversation that the template shows as it is gives the same prompt as in transformers.

Here a message's content is always a list of parts. It takes the template's form last, in `_Dialect.render`.
"""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product

from launcher.frontend.errors import ApiError, invalid
from launcher.frontend.fields import Json
from launcher.frontend.prompt.rewrites import (
    SYSTEM_ROLES,
    CallWriter,
    Step,
    calls_as_text,
    has_images,
    in_prose,
    joined_parts,
    list_rewrites,
    text_part,
)
from launcher.frontend.prompt.template import ChatTemplate, TemplateFailure
from launcher.frontend.reply.formats import PLAIN_JSON, CallFormat

_MARK = f"{secrets.randbelow(10**18):018}"  # Digits pass through any filter, and no client can know these.
_MARKS = re.compile(_MARK + r"(\d{8})")
_END_MARK = f"{_MARK}."  # of the text that the answer continues
_SAMPLE_QUESTION: Json = {"role": "user", "content": [{"type": "text", "text": "?"}]}
_SAMPLE_TOOL: Json = {"type": "function", "function": {"name": "f"}}


def try_question(template: ChatTemplate, *, takes_images: bool) -> None:
    """Raises `ApiError` if the template cannot show even one question."""
    write_prompt(template, [_SAMPLE_QUESTION], [], {}, takes_images=takes_images)


def write_prompt(
    template: ChatTemplate,
    messages: list[Json],
    tools: list[Json],
    variables: Json,
    *,
    takes_images: bool,
    call_format: CallFormat | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> str:
    """Raises `ApiError` if the template refuses the conversation, or leaves a message out however it is put.

    Tools and calls that the template does not show are written in `call_format`. Under `continue_final_message` the
    prompt ends inside the last message, and so has no generation prompt. The answer then starts no text, and must keep
    its first space.
    """
    dialect, form, given = _learn_dialect(template, takes_images), call_format or PLAIN_JSON, len(messages)
    variables = {"add_generation_prompt": add_generation_prompt and not continue_final_message} | variables
    write_calls: CallWriter = in_prose
    if tools:  # The model's own spelling, so that the next turn's prompt starts with the tokens that it wrote.
        write_calls = partial(form.write, held=any(tool["function"].get("strict") for tool in tools))
    if continue_final_message:
        messages = _with_end_mark(messages)
    if tools and not _shows_tools(template, dialect):
        # The template may show calls in a form of its own, which the model would copy in place of the one it is told.
        messages = [calls_as_text(write_calls, [message])[0] for message in messages]
        messages, tools = _with_tools_told(messages, tools, form), []
    prompt = _fit(template, dialect, messages, tools, variables, list_rewrites(write_calls), len(messages) - given)
    return _up_to_end_mark(prompt) if continue_final_message else prompt


def _fit(
    template: ChatTemplate,
    dialect: "_Dialect",
    messages: list[Json],
    tools: list[Json],
    variables: Json,
    untried: list["Step"],
    added: int,
) -> str:
    """The first `added` messages are not the client's."""
    marked, places = _marked(messages)
    first_refusal, last_resort = None, untried[-1]
    while True:
        try:
            lost = _lost(dialect.render(template, marked, tools, variables), places)
        except ApiError as refusal:
            first_refusal = first_refusal or refusal
            # What a template says of other roles, such as that they must alternate, is the client's to hear.
            lost = [place for place in places if place.kind in ("call", "tool")]
        else:
            if not (lost and template.takes_messages):
                return dialect.render(template, messages, tools, variables)
        kinds = {place.kind for place in lost}
        step = next((step for step in untried if step.mends & kinds), None)
        if step is None or (first_refusal and step is last_resort):
            if first_refusal:
                raise _refusal_of_a_tool(template, dialect, tools, variables) or first_refusal
            advice = (
                "the chat template leaves it out of the prompt: serve the model with a --chat-template that shows it"
            )
            raise invalid(f"messages[{max(lost[0].index - added, 0)}]", advice)
        untried.remove(step)
        marked, messages = step.rewrite(marked), step.rewrite(messages)


def _refusal_of_a_tool(
    template: ChatTemplate, dialect: "_Dialect", tools: list[Json], variables: Json
) -> ApiError | None:
    """The error for a tool that the template fails on, whatever the messages are."""

    def cause_of_failure(shown: list[Json]) -> str | None:
        try:
            dialect.render(template, [_SAMPLE_QUESTION], shown, variables)
        except TemplateFailure as failure:
            return failure.cause
        return None

    if not tools or "messages" in variables or cause_of_failure([_SAMPLE_TOOL]) is not None:
        return None
    while half := len(tools) // 2:
        tools = tools[half:] if cause_of_failure(tools[:half]) is None else tools[:half]
    if (cause := cause_of_failure(tools)) is None:
        return None
    return invalid(
        "tools",
        f"the chat template failed on the function '{tools[0]['function']['name']}' ({cause}): write its parameters "
        "more plainly, such as with anyOf for a list of types, or serve the model with another --chat-template",
    )


# Tools that the template does not show


@lru_cache(8)
def _shows_tools(template: ChatTemplate, dialect: "_Dialect") -> bool:
    """One that fails on the sample gets the tools, so that the client hears what it says of them."""
    try:
        return _MARK in dialect.render(template, [_SAMPLE_QUESTION], [_SAMPLE_TOOL | {"function": {"name": _MARK}}], {})
    except ApiError:
        return template.takes_tools


def _with_tools_told(messages: list[Json], tools: list[Json], form: CallFormat) -> list[Json]:
    """At the end of the first system message, where they stay from turn to turn.

    A small model is sensitive to these words, so run tests/cluster/test_tool_loops.py after a change to them.
    """
    example = form.write([("function_name", {"argument": "value"})], held=True)
    told = (
        f"You have access to the following tools:\n<tools>{json.dumps(tools, ensure_ascii=False)}</tools>\n\n"
        "When you need no tool, answer in plain words. "
        f"Otherwise you MUST call a tool, in this format and with no other text:\n{example}\n"
        "After the tool's message, tell the user its result in plain words."
    )
    system = {"role": "system", "content": [text_part(told)]}
    if len(messages) > 1 and messages[0]["role"] in SYSTEM_ROLES:
        return [messages[0] | {"content": joined_parts([messages[0], system])}, *messages[1:]]
    return [system, *messages]


# A last message that the answer continues


def _with_end_mark(messages: list[Json]) -> list[Json]:
    """The space after the mark shows whether the template trims a message."""
    last = messages[-1]
    if last.get("tool_calls") or has_images(last["content"][-1:]):
        raise invalid("continue_final_message", "the last message must end with text, not with a call or an image")
    return [*messages[:-1], last | {"content": [*last["content"], text_part(f"{_END_MARK} ")]}]


def _up_to_end_mark(prompt: str) -> str:
    before, found, after = prompt.partition(_END_MARK)
    if not found:
        raise invalid("continue_final_message", "the chat template leaves the last message out of the prompt")
    return before if after.startswith(" ") else before.rstrip()


# Marks


@dataclass(frozen=True)
class _Place:
    index: int  # of its message
    kind: str  # the message's role, "call", or "preamble" for the text beside calls


def _marked(messages: list[Json]) -> tuple[list[Json], list[_Place]]:
    """Marks go last, since templates cut an earlier answer's reasoning off its start."""
    places: list[_Place] = []

    def mark(index: int, kind: str) -> str:
        places.append(_Place(index, kind))
        return f"{_MARK}{len(places) - 1:08}"

    def marked_call(index: int, call: Json) -> Json:
        arguments, label = call["function"]["arguments"], mark(index, "call")
        arguments = arguments | {label: label} if isinstance(arguments, dict) else f"{arguments}{label}"
        return call | {"function": call["function"] | {"arguments": arguments}}

    def marked_message(index: int, message: Json) -> Json:
        role, calls = message["role"], message.get("tool_calls")
        kind = "preamble" if calls else "system" if role in SYSTEM_ROLES else role
        parts = [
            text_part(part["text"] + mark(index, kind)) if part.get("text") else part for part in message["content"]
        ]
        if role == "tool" and parts == message["content"]:  # Even a result with no words tells that the call is over.
            parts.append(text_part(mark(index, kind)))
        marked_calls = {"tool_calls": [marked_call(index, call) for call in calls]} if calls else {}
        return message | {"content": parts} | marked_calls

    return [marked_message(index, message) for index, message in enumerate(messages)], places


def _lost(prompt: str, places: list[_Place]) -> list[_Place]:
    shown = set(map(int, _MARKS.findall(prompt)))
    return [place for number, place in enumerate(places) if number not in shown]


# Dialects


@dataclass(frozen=True)
class _Dialect:
    """The form in which a template reads content, tools and calls."""

    parts: bool  # Content is a list of parts, even with no image.
    whole_tools: bool = False  # Each function has a description and parameters.
    listed_tools: bool = False  # With no tools, `tools` is an empty list and not null.
    single_calls: bool = False  # A message has one call.
    null_content: bool = False  # Beside calls, content is null if it is empty.
    text_arguments: bool = False  # They are JSON text, not an object.
    short_ids: bool = False  # Nine letters and digits, as Mistral's templates demand.

    def render(self, template: ChatTemplate, messages: list[Json], tools: list[Json], variables: Json) -> str:
        if self.whole_tools:
            tools = [tool | {"function": _whole(tool["function"])} for tool in tools]
        if self.listed_tools:
            variables = {"tools": []} | variables
        return template.render(self._messages(messages), variables | ({"tools": tools} if tools else {}))

    def _messages(self, messages: list[Json]) -> list[Json]:
        written = []
        for message in messages:
            message = message | {"content": self._content(message["content"])}
            if "tool_call_id" in message:
                message["tool_call_id"] = self._id(message["tool_call_id"])
            if not (calls := [self._call(call) for call in message.get("tool_calls", [])]):
                written.append(message)
                continue
            blank = self._content([])
            for group in [[call] for call in calls] if self.single_calls else [calls]:
                content = None if self.null_content and message["content"] == blank else message["content"]
                written.append(message | {"content": content, "tool_calls": group})
                message = message | {"content": blank}
        return written

    def _content(self, parts: list[Json]) -> str | list[Json]:
        if has_images(parts):
            return parts
        text = "".join(part["text"] for part in parts)
        return [text_part(text)] if self.parts else text

    def _call(self, call: Json) -> Json:
        function = call["function"]
        if self.text_arguments and not isinstance(function["arguments"], str):
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"id": self._id(call["id"]), "function": function}

    def _id(self, given: str) -> str:
        return hashlib.sha256(given.encode()).hexdigest()[:9] if self.short_ids and len(given) != 9 else given


def _whole(function: Json) -> Json:
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    return function | {"description": function.get("description", ""), "parameters": parameters}


@lru_cache(8)
def _learn_dialect(template: ChatTemplate, takes_images: bool) -> _Dialect:
    """The plainest dialect in which the template shows a sample. With none, calls will be lost, and so rewritten."""
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": [text_part("!")]} for name in "ab"]

    def shows(dialect: _Dialect, sample: list[Json], *, with_tool: bool = True) -> bool:
        marked, places = _marked(sample)
        try:
            prompt = dialect.render(template, marked, [_SAMPLE_TOOL] if with_tool else [], {})
        except ApiError:
            return False
        is_pythons = re.search(rf"'\??{_MARK}", prompt)  # A list or an object was printed where text was expected.
        return not is_pythons and all(place.kind == "tool" for place in _lost(prompt, places))

    forms = [_Dialect(parts, whole) for parts in (takes_images, not takes_images) for whole in (False, True)]
    plain = next((form for form in forms if shows(form, [_SAMPLE_QUESTION])), forms[0])
    toolless = (plain, replace(plain, listed_tools=True))
    plain = next((form for form in toolless if shows(form, [_SAMPLE_QUESTION], with_tool=False)), plain)
    traits = sorted(product((False, True), repeat=4), key=sum)
    dialects = (_Dialect(plain.parts, plain.whole_tools, plain.listed_tools, *each) for each in traits)
    sample = [_SAMPLE_QUESTION, {"role": "assistant", "content": [], "tool_calls": calls}, *results]
    return next((dialect for dialect in dialects if shows(dialect, sample)), plain)
