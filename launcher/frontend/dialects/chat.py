"""From a chat's body to its spec: the prompt that the template writes, and the form that the reply must take."""

from dataclasses import dataclass, replace

from launcher.frontend.dialects.schema import ChatBody, parse
from launcher.frontend.errors import ApiError, invalid
from launcher.frontend.fields import Json
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.fitting import write_prompt
from launcher.frontend.prompt.grammar.build import Grammar, build_grammar
from launcher.frontend.prompt.media.prompt import Prompt
from launcher.frontend.prompt.tool_fields import AllowedChoice, Function, NamedChoice
from launcher.frontend.reply.formats import PLAIN_JSON, THINK_CLOSING, THINK_OPENING, CallFormat
from launcher.frontend.reply.parser import ReplyRules
from launcher.frontend.spec import RequestSpec, check_model_name, make_spec, tokenize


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
    mode, functions = _callable_functions(body)
    if (template := model.tool_template if functions else model.template) is None:
        advice = "This model has no chat template: use /v1/completions, or serve it with --chat-template."
        raise ApiError(400, advice, param="messages", code="no_chat_template")
    if functions and mode == "auto":
        _check_free_choice(model.call_format)

    images = [
        (f"messages[{m}].content[{p}].image_url", part.image_url.url)
        for m, message in enumerate(body.messages)
        for p, part in enumerate(message.content)
        if part.image_url
    ]
    model.media.check_count(len(images))

    # With no grammar to hold it to the allowed functions, the model is told of no others.
    shown = [tool.as_function() for tool in body.tools] if mode == "required" else functions.values()
    tools = [{"type": "function", "function": function.model_dump(exclude_unset=True)} for function in shown]
    messages = [message.for_template() for message in body.messages]
    text = write_prompt(
        template, messages, tools, _variables(body), takes_images=model.takes_images, call_format=model.call_format
    )
    tokens = tokenize(model, text, "messages", add_special_tokens=False)  # the template writes them itself

    rules = ReplyRules(
        starts_thinking=template.knows_thinking and text.rstrip().endswith(THINK_OPENING),
        functions=frozenset(function.name for function in functions.values()),
        call_format=model.call_format or PLAIN_JSON,
        forced=mode == "required",
        parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, NamedChoice),
        custom=frozenset(tool.name for tool in body.tools if tool.type == "custom"),
        strict=any(function.strict for function in functions.values()),
    )
    may_think = template.knows_thinking and not text.rstrip().endswith(THINK_CLOSING)
    return Chat(body, tokens, images, rules, _grammar(model, body, functions, rules, may_think))


def chat_spec(model: ServedModel, chat: Chat, prompt: Prompt) -> RequestSpec:
    """`prompt` is the chat's tokens with its images put in."""
    logprobs = chat.body.top_logprobs if chat.body.logprobs else None
    spec = make_spec(model, chat.body, [prompt.tokens], "messages", logprobs, model.max_model_len, chat.grammar)
    jobs = [replace(job, pictures=prompt.pictures, pixels=prompt.pixels) for job in spec.jobs]
    return replace(spec, jobs=jobs, reply=chat.rules, drops_first_space=model.vocabulary.drops_first_space)


def _callable_functions(body: ChatBody) -> tuple[str, dict[str, Function]]:
    """Whether calls are none, auto or required; and the functions allowed, keyed by the fields of their schemas."""
    offered = {tool.name for tool in body.tools}
    if len(offered) < len(body.tools):
        raise invalid("tools", "two functions have the same name")
    choice, mode = body.tool_choice, "required"
    if isinstance(choice, NamedChoice):
        allowed = {choice.name}
    elif isinstance(choice, AllowedChoice):
        mode, allowed = choice.allowed_tools.mode, {tool.name for tool in choice.allowed_tools.tools}
    else:
        mode, allowed = choice, set() if choice == "none" else offered
    if unknown := allowed - offered:
        raise invalid("tool_choice", f"'tools' has no function named '{min(unknown)}'")
    if mode == "required" and not allowed:
        raise invalid("tool_choice", "required needs at least one function in 'tools'")
    functions = {}
    for index, tool in enumerate(body.tools):
        if tool.name in allowed:
            field = f"tools[{index}].{'function.parameters' if tool.type == 'function' else 'custom.format'}"
            if mode == "required" and tool.custom and tool.custom.grammar and tool.custom.grammar.syntax == "lark":
                raise invalid(field, "a Lark grammar cannot be enforced: use a regex, or set 'tool_choice' to auto")
            functions[field] = tool.as_function()
    return mode, functions


def _variables(body: ChatBody) -> Json:
    variables = body.model_dump(include={"reasoning_effort", "verbosity"}, exclude_none=True)
    if body.reasoning_effort:  # Most templates know only this switch.
        variables["enable_thinking"] = body.reasoning_effort != "none"
    return variables | body.chat_template_kwargs


def _check_free_choice(call_format: CallFormat | None) -> None:
    if call_format is None:
        problem = "The format of this model's tool calls is not known: serve it with --tool-call-parser"
        message = f"{problem}, or set 'tool_choice' to required, to a function or to none."
        raise ApiError(400, message, param="tools", code="tools_not_supported")


def _grammar(
    model: ServedModel, body: ChatBody, functions: dict[str, Function], rules: ReplyRules, may_think: bool
) -> Grammar | None:
    answer = None if rules.forced else body.answer_schema()
    if answer is None and not rules.holds_calls:
        return None
    strict = bool(body.response_format and body.response_format.strict)
    return build_grammar(model.vocabulary, answer, functions, rules, may_think=may_think, strict=strict)
