"""From the bodies of chat and text completions to neutral requests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from typing_extensions import Self

from launcher.frontend.dialects.completions.formatters import ChatFormatter, CompletionFormatter, FunctionCallFormatter
from launcher.frontend.dialects.completions.schema import ChatBody, CompletionBody, GenerationBody
from launcher.frontend.dialects.exchange import ChatExchange, Exchange, Formatter
from launcher.frontend.dialects.parsing import parse
from launcher.frontend.errors import invalid
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt import tool_fields
from launcher.frontend.request import AnswerFormat, Continuation, Conversation, Options, Tool, ToolChoice
from launcher.frontend.spec import RequestSpec, completion_spec


class TextCompletion(Exchange):
    def __init__(self, data: bytes) -> None:
        body = parse(CompletionBody, data)
        self._names = _limit_name(body)
        self._continuation = Continuation(
            body.prompt, _options(body, body.logprobs), body.echo, body.add_special_tokens
        )

    @classmethod
    def read(cls, model: ServedModel, data: bytes) -> tuple[Self, RequestSpec]:
        exchange = cls(data)
        with exchange.in_own_terms():
            return exchange, completion_spec(model, exchange._continuation)

    def field_names(self) -> Mapping[str, str]:
        return self._names

    def formatter(self, model: ServedModel, spec: RequestSpec) -> Formatter:
        return CompletionFormatter(model, spec)


class ChatCompletion(ChatExchange):
    def __init__(self, data: bytes) -> None:
        body = parse(ChatBody, data)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "it needs 'logprobs' to be true")
        self._has_functions = bool(body.functions)
        self._names = _limit_name(body) | {"logprobs": "top_logprobs"}
        tools = neutral_tools(body.tools)
        if body.functions:
            self._names |= {"tools": "functions", "tool_choice": "function_call"}
            tools = [Tool(each, f"functions[{index}].parameters") for index, each in enumerate(body.functions)]
        self.conversation = Conversation(
            messages=[message.neutral(f"messages[{index}]") for index, message in enumerate(body.messages)],
            options=_options(body, body.top_logprobs if body.logprobs else None),
            tools=tools,
            tool_choice=_tool_choice(body),
            reasoning_effort=body.reasoning_effort,
            verbosity=body.verbosity,
            **body.template_settings(),
        )

    def field_names(self) -> Mapping[str, str]:
        return self._names

    def formatter(self, model: ServedModel, spec: RequestSpec) -> Formatter:
        return (FunctionCallFormatter if self._has_functions else ChatFormatter)(model, spec)


def neutral_tools(tools: Sequence[tool_fields.Tool]) -> list[Tool]:
    schema_fields = {"function": "function.parameters", "custom": "custom.format"}
    return [Tool(getattr(each, each.type), f"tools[{i}].{schema_fields[each.type]}") for i, each in enumerate(tools)]


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, tool_fields.NamedChoice):
        return ToolChoice("required", frozenset([choice.name]), parallel=False)
    if isinstance(choice, tool_fields.AllowedChoice):
        allowed = choice.allowed_tools
        return ToolChoice(allowed.mode, frozenset(tool.name for tool in allowed.tools), parallel)
    return ToolChoice(choice, None, parallel)


def _limit_name(body: GenerationBody) -> dict[str, str]:
    return {"max_tokens": "max_completion_tokens"} if body.max_completion_tokens else {}


def _options(body: GenerationBody, logprobs: int | None) -> Options:
    if body.stream and body.prompt_logprobs:
        raise invalid("prompt_logprobs", "a stream has no place for them: set 'stream' to false")
    form = body.response_format
    schema = form.answer_schema() if form else None
    return replace(
        body.options(AnswerFormat(schema, form.strict) if form and schema is not None else None),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        n=body.n,
        stops=body.stop,
        logprobs=logprobs,
        prompt_logprobs=None if body.stream else body.prompt_logprobs,
        include_usage=body.stream_options is not None and body.stream_options.include_usage,
        return_token_ids=body.return_token_ids,
    )
