"""Fits a conversation to a chat template, so that the prompt holds all of it.

A template skips in silence whatever it has no branch for. So a copy of the conversation, with a mark on each text and
each call, is rendered first. While marks are lost, the conversation is rewritten in plainer terms and tried again.
A conversation that the template shows as it is gives the same prompt as in transformers.

Here a message's content is always a list of parts. It takes the template's form last, in `TemplateStyle.render`.
"""

import json
from functools import lru_cache, partial

from launcher.frontend.errors import ApiError, invalid
from launcher.frontend.fields import Json
from launcher.frontend.prompt.marks import MARK, lost_places, with_marks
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
from launcher.frontend.prompt.styles import SAMPLE_QUESTION, SAMPLE_TOOL, TemplateStyle, learn_style
from launcher.frontend.prompt.template import ChatTemplate, TemplateFailure
from launcher.frontend.reply.formats import PLAIN_JSON, CallFormat

_END_MARK = f"{MARK}."  # of the text that the answer continues


def try_question(template: ChatTemplate, *, takes_images: bool) -> None:
    """Raises `ApiError` if the template cannot show even one question."""
    write_prompt(template, [SAMPLE_QUESTION], [], {}, takes_images=takes_images)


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
    style, form, given = learn_style(template, takes_images), call_format or PLAIN_JSON, len(messages)
    variables = {"add_generation_prompt": add_generation_prompt and not continue_final_message} | variables
    write_calls: CallWriter = in_prose
    if tools:  # The model's own spelling, so that the next turn's prompt starts with the tokens that it wrote.
        write_calls = partial(form.write, held=any(tool["function"].get("strict") for tool in tools))
    if continue_final_message:
        messages = _with_end_mark(messages)
    if tools and not _shows_tools(template, style):
        # The template may show calls in a form of its own, which the model would copy in place of the one it is told.
        messages = [calls_as_text(write_calls, [message])[0] for message in messages]
        messages, tools = _with_tools_told(messages, tools, form), []
    prompt = _fit(template, style, messages, tools, variables, list_rewrites(write_calls), len(messages) - given)
    return _up_to_end_mark(prompt) if continue_final_message else prompt


def _fit(
    template: ChatTemplate,
    style: TemplateStyle,
    messages: list[Json],
    tools: list[Json],
    variables: Json,
    untried: list[Step],
    added: int,
) -> str:
    """Render the messages, rewriting them until the template shows them all. The first `added` are not the client's."""
    marked, places = with_marks(messages)
    first_refusal, last_resort = None, untried[-1]
    while True:
        try:
            lost = lost_places(style.render(template, marked, tools, variables), places)
        except ApiError as refusal:
            first_refusal = first_refusal or refusal
            # Only calls and their results are rewritten after a refusal. Any other complaint, such as that roles must
            # alternate, goes to the client.
            lost = [place for place in places if place.kind in ("call", "tool")]
        else:
            if not (lost and template.takes_messages):
                return style.render(template, messages, tools, variables)
        kinds = {place.kind for place in lost}
        step = next((step for step in untried if step.mends & kinds), None)
        if step is None or (first_refusal and step is last_resort):
            if first_refusal:
                raise _refusal_of_a_tool(template, style, tools, variables) or first_refusal
            advice = (
                "the chat template leaves it out of the prompt: serve the model with a --chat-template that shows it"
            )
            raise invalid(f"messages[{max(lost[0].index - added, 0)}]", advice)
        untried.remove(step)
        marked, messages = step.rewrite(marked), step.rewrite(messages)


def _refusal_of_a_tool(
    template: ChatTemplate, style: TemplateStyle, tools: list[Json], variables: Json
) -> ApiError | None:
    """The error for a tool that the template fails on, whatever the messages are."""

    def cause_of_failure(shown: list[Json]) -> str | None:
        try:
            style.render(template, [SAMPLE_QUESTION], shown, variables)
        except TemplateFailure as failure:
            return failure.cause
        return None

    if not tools or "messages" in variables or cause_of_failure([SAMPLE_TOOL]) is not None:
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
def _shows_tools(template: ChatTemplate, style: TemplateStyle) -> bool:
    """If the template fails on the sample but reads `tools`, it gets the real ones, so the client sees its error."""
    try:
        return MARK in style.render(template, [SAMPLE_QUESTION], [SAMPLE_TOOL | {"function": {"name": MARK}}], {})
    except ApiError:
        return template.takes_tools


def _with_tools_told(messages: list[Json], tools: list[Json], form: CallFormat) -> list[Json]:
    """Describe the tools at the end of the first system message, where they stay from turn to turn.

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
