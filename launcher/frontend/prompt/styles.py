"""The style in which a chat template reads content, tools and calls, found by rendering samples with it."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from launcher.frontend.errors import ApiError
from launcher.frontend.fields import Json
from launcher.frontend.prompt.marks import MARK, lost_places, with_marks
from launcher.frontend.prompt.rewrites import has_images, text_part
from launcher.frontend.prompt.template import ChatTemplate

SAMPLE_QUESTION: Json = {"role": "user", "content": [{"type": "text", "text": "?"}]}
SAMPLE_TOOL: Json = {"type": "function", "function": {"name": "f"}}


@dataclass(frozen=True)
class TemplateStyle:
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
def learn_style(template: ChatTemplate, takes_images: bool) -> TemplateStyle:
    """The plainest style in which the template shows a sample conversation.

    If no style shows the sample's calls, a real conversation's calls will be lost too, and `fitting.py` rewrites them.
    """
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": [text_part("!")]} for name in "ab"]

    def shows(style: TemplateStyle, sample: list[Json], *, with_tool: bool = True) -> bool:
        marked, places = with_marks(sample)
        try:
            prompt = style.render(template, marked, [SAMPLE_TOOL] if with_tool else [], {})
        except ApiError:
            return False
        has_repr = re.search(rf"'\??{MARK}", prompt)  # A list or an object was printed where text was expected.
        return not has_repr and all(place.kind == "tool" for place in lost_places(prompt, places))

    forms = [TemplateStyle(parts, whole) for parts in (takes_images, not takes_images) for whole in (False, True)]
    plain = next((form for form in forms if shows(form, [SAMPLE_QUESTION])), forms[0])
    toolless = (plain, replace(plain, listed_tools=True))
    plain = next((form for form in toolless if shows(form, [SAMPLE_QUESTION], with_tool=False)), plain)
    traits = sorted(product((False, True), repeat=4), key=lambda each: each.count(True))  # the last four fields
    styles = (TemplateStyle(plain.parts, plain.whole_tools, plain.listed_tools, *each) for each in traits)
    sample = [SAMPLE_QUESTION, {"role": "assistant", "content": [], "tool_calls": calls}, *results]
    return next((style for style in styles if shows(style, sample)), plain)
