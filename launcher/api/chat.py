"""From a chat's body to its order: the prompt that the template writes, and the form that the reply must take."""

import json
from dataclasses import dataclass, replace

from launcher.api.errors import ApiError, invalid
from launcher.api.fields import Json
from launcher.api.grammar.build import Grammar, build_grammar
from launcher.api.media.prompt import Prompt
from launcher.api.messages import as_parts
from launcher.api.model import ServedModel
from launcher.api.order import Order, check_model_name, make_order, tokenize
from launcher.api.reply.formats import PLAIN_JSON, THINK_CLOSING, THINK_OPENING, CallFormat
from launcher.api.reply.parser import ReplyRules
from launcher.api.schema import ChatBody, parse
from launcher.api.template import ChatTemplate
from launcher.api.tool_fields import Function, NamedChoice


@dataclass(frozen=True)
class Chat:
    body: ChatBody
    tokens: list[int]  # with one placeholder for each image
    images: list[tuple[str, str]]  # each one's field and URL
    rules: ReplyRules
    grammar: Grammar | None


def read_chat(model: ServedModel, data: bytes) -> Chat:
    body = parse(ChatBody, data)
    check_model_name(model, body.model)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs 'logprobs' to be true")
    if (template := model.template) is None:
        advice = "This model has no chat template: use /v1/completions, or serve it with --chat-template."
        raise ApiError(400, advice, param="messages", code="no_chat_template")
    functions = _callable_functions(body)
    if functions and body.tool_choice == "auto":
        _check_free_choice(template, model.call_format)

    images = [
        (f"messages[{m}].content[{p}].image_url", part.image_url.url)
        for m, message in enumerate(body.messages)
        for p, part in enumerate(message.content)
        if part.image_url
    ]
    model.media.check_count(len(images))

    messages = [form for each in body.messages for form in _fitted(each.for_template(), template, model.call_format)]
    if model.takes_images:  # Such a model's template may read only lists of parts.
        messages = [each | {"content": as_parts(each["content"])} for each in messages]
    tools = {"tools": [tool.model_dump(exclude_unset=True) for tool in body.tools]} if functions else {}
    text = template.render(messages, body.chat_template_kwargs | tools)
    tokens = tokenize(model, text, "messages", add_special_tokens=False)  # the template writes them itself

    rules = ReplyRules(
        starts_thinking=template.knows_thinking and text.rstrip().endswith(THINK_OPENING),
        functions=frozenset(function.name for function in functions.values()),
        call_format=model.call_format or PLAIN_JSON,
        forced=body.tool_choice not in ("auto", "none"),
        parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, NamedChoice),
    )
    may_think = template.knows_thinking and not text.rstrip().endswith(THINK_CLOSING)
    return Chat(body, tokens, images, rules, _grammar(model, body, functions, rules, may_think))


def order_chat(model: ServedModel, chat: Chat, prompt: Prompt) -> Order:
    """`prompt` is the chat's tokens with its images put in."""
    logprobs = chat.body.top_logprobs if chat.body.logprobs else None
    order = make_order(model, chat.body, [prompt.tokens], "messages", logprobs, model.max_model_len, chat.grammar)
    jobs = [replace(job, pictures=prompt.pictures, pixels=prompt.pixels) for job in order.jobs]
    return replace(order, jobs=jobs, reply=chat.rules)


def _callable_functions(body: ChatBody) -> dict[str, Function]:
    """Those that `tool_choice` allows, keyed by the field that holds their schema."""
    functions = {f"tools[{index}].function.parameters": tool.function for index, tool in enumerate(body.tools)}
    if len({function.name for function in functions.values()}) < len(functions):
        raise invalid("tools", "two functions have the same name")
    if isinstance(body.tool_choice, NamedChoice):
        name = body.tool_choice.function.name
        functions = {field: function for field, function in functions.items() if function.name == name}
        if not functions:
            raise invalid("tool_choice", f"'tools' has no function named '{name}'")
    if body.tool_choice == "required" and not functions:
        raise invalid("tool_choice", "required needs at least one function in 'tools'")
    return {} if body.tool_choice == "none" else functions


def _check_free_choice(template: ChatTemplate, call_format: CallFormat | None) -> None:
    if not template.takes_tools:
        problem = "This model's chat template ignores 'tools': serve it with a --chat-template that shows them"
    elif call_format is None:
        problem = "The format of this model's tool calls is not known: serve it with --tool-call-parser"
    else:
        return
    message = f"{problem}, or set 'tool_choice' to required, to a function or to none."
    raise ApiError(400, message, param="tools", code="tools_not_supported")


def _fitted(message: Json, template: ChatTemplate, call_format: CallFormat | None) -> list[Json]:
    """An assistant's earlier calls, in a form that the template neither drops nor refuses."""
    calls = message.pop("tool_calls", None)
    if not calls:
        return [message]
    if not template.takes_calls:  # As prose: shown JSON, such a model repeats it where it should answer.
        functions = [call["function"] for call in calls]
        told = [
            f"I called {each['name']} with {json.dumps(each['arguments'], ensure_ascii=False)}." for each in functions
        ]
        return [message | {"content": "\n".join([message["content"], *told]).lstrip()}]
    if call_format is None or call_format.parallel:
        return [message | {"tool_calls": calls}]
    return [message | {"tool_calls": [call]} | ({"content": ""} if index else {}) for index, call in enumerate(calls)]


def _grammar(
    model: ServedModel, body: ChatBody, functions: dict[str, Function], rules: ReplyRules, may_think: bool
) -> Grammar | None:
    answer = None if rules.forced else body.answer_schema()
    if answer is None and not rules.forced:
        return None
    strict = bool(body.response_format and body.response_format.strict)
    return build_grammar(model.vocabulary, answer, functions, rules, may_think=may_think, strict=strict)
