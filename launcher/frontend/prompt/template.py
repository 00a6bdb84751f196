"""Chat templates: Jinja in a sandbox, with what templates published for transformers expect to find."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from io import StringIO
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from launcher.frontend.errors import ApiError, invalid, printable
from launcher.frontend.fields import Json
from launcher.frontend.reply.formats import THINK_CLOSING, THINK_OPENING

MAX_PROMPT_CHARACTERS = 1 << 24


class TemplateFailure(ApiError):
    """It blames the messages, which most failures are about."""

    def __init__(self, cause: str) -> None:
        refusal = invalid("messages", f"the chat template failed: {cause}")
        super().__init__(refusal.status, str(refusal), param=refusal.param, code=refusal.code)
        self.cause = cause


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    return _bounded(encoder.iterencode(value)) if options.get("indent") else encoder.encode(value)


def _bounded(pieces: Iterator[str]) -> str:
    """Indenting deeply nested JSON can make a prompt hundreds of times the size of its request."""
    text = StringIO(newline="")
    for piece in pieces:
        text.write(piece)
        if text.tell() > MAX_PROMPT_CHARACTERS:
            raise TemplateError(f"the prompt is longer than {MAX_PROMPT_CHARACTERS:,} characters")
    return text.getvalue()


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        """Raises `jinja2.TemplateSyntaxError`."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        tree = environment.parse(source)
        self.source = source
        names = {name.name for name in tree.find_all(nodes.Name)}
        self.takes_messages, self.takes_tools = "messages" in names, "tools" in names
        self.knows_thinking = THINK_OPENING in source or THINK_CLOSING in source
        self._template = environment.from_string(tree)
        self._variables = {**special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        self._developer_role = "developer" if re.search("[\"']developer[\"']", source) else "system"

    def render(self, messages: list[Json], variables: Json) -> str:
        if "messages" in variables:
            raise invalid("chat_template_kwargs", "it must not set 'messages'")
        messages = [
            {**each, "role": self._developer_role} if each["role"] == "developer" else each for each in messages
        ]
        try:
            return _bounded(self._template.generate({**self._variables, **variables, "messages": messages}))
        except Exception as error:  # a template is a program, and can fail in any way on input it did not expect
            raise TemplateFailure(printable(str(error), 500).rstrip(".")) from None
