"""From a conversation to its spec: the prompt that the template writes, and the form that the reply must take."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from launcher.frontend.errors import ApiError, invalid
from launcher.frontend.fields import Json
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.fitting import write_prompt
from launcher.frontend.prompt.grammar.build import Grammar, build_grammar
from launcher.frontend.prompt.media.data_urls import Lifted
from launcher.frontend.prompt.media.prompt import Prompt
from launcher.frontend.prompt.tokens import prompt_tokens
from launcher.frontend.prompt.tool_fields import CustomTool, Function
from launcher.frontend.reply.formats import PLAIN_JSON, THINK_CLOSING, THINK_OPENING, CallFormat
from launcher.frontend.reply.parser import ReplyRules
from launcher.frontend.request import Conversation
from launcher.frontend.spec import RequestSpec, blank_job, check_model_name, make_spec
from launcher.protocol.jobs import Job
from launcher.protocol.tenants import Tenant


@dataclass(frozen=True)
class Chat:
    """A conversation with its prompt written, before its images are decoded."""

    conversation: Conversation
    tokens: list[int]  # with one placeholder for each image
    images: list[tuple[str, str]]  # each one's field in the request, and its URL
    rules: ReplyRules
    grammar: Grammar | None
    blank: Job  # what its jobs share: see `blank_job`


def write_chat(model: ServedModel, conversation: Conversation) -> Chat:
    options = conversation.options
    check_model_name(model, options.model)
    mode, functions = _callable_functions(conversation)
    if (template := model.tool_template if functions else model.template) is None:
        advice = "This model has no chat template: use /v1/completions, or serve it with --chat-template."
        raise ApiError(400, advice, param="messages", code="no_chat_template")
    if functions and mode == "auto":
        _check_free_choice(model.call_format)

    images = [(image.origin, image.url) for message in conversation.messages for image in message.images]
    model.media.check_count(len(images))
    if images and options.truncate_prompt_tokens is not None:
        raise invalid("truncate_prompt_tokens", "a prompt with images cannot be truncated: leave messages out instead")

    # With no grammar to hold it to the allowed functions, the model is told of no others.
    shown = [tool.as_function() for tool in conversation.tools] if mode == "required" else functions.values()
    tools = [{"type": "function", "function": function.model_dump(exclude_unset=True)} for function in shown]
    text = write_prompt(
        template,
        [message.for_template() for message in conversation.messages],
        tools,
        _variables(conversation),
        takes_images=model.takes_images,
        call_format=model.call_format,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
    )
    tokens = prompt_tokens(model, text, "messages", options, add_special_tokens=conversation.add_special_tokens)

    rules = ReplyRules(
        starts_thinking=template.knows_thinking and text.rstrip().endswith(THINK_OPENING),
        functions=frozenset(function.name for function in functions.values()),
        call_format=model.call_format or PLAIN_JSON,
        forced=mode == "required",
        parallel=conversation.tool_choice.parallel,
        custom=frozenset(tool.name for tool in conversation.tools if isinstance(tool.definition, CustomTool)),
        strict=any(function.strict for function in functions.values()),
    )
    may_think = template.knows_thinking and not text.rstrip().endswith(THINK_CLOSING)
    grammar = _grammar(model, conversation, functions, rules, may_think)
    return Chat(conversation, tokens, images, rules, grammar, blank_job(model, options, grammar))


async def with_images(
    model: ServedModel,
    chat: Chat,
    lifted: Lifted,
    tenant: Tenant,
    check: Callable[[Prompt], Awaitable[None]] | None = None,
) -> Prompt:
    """The chat's prompt with its images put in. If it has any, `check` may refuse it before they are decoded."""
    salt, scaling = tenant.salt(chat.conversation.options.cache_salt), chat.conversation.mm_processor_kwargs
    return await model.media.expand(chat.tokens, chat.images, lifted, salt, scaling, check)


def chat_spec(model: ServedModel, chat: Chat, prompt: Prompt) -> RequestSpec:
    """`prompt` is the chat's tokens with its images put in."""
    options = chat.conversation.options
    spec = make_spec(model, options, chat.blank, [prompt.tokens], "messages", model.max_model_len, chat.grammar)
    jobs = [replace(job, pictures=prompt.pictures, pixels=prompt.pixels) for job in spec.jobs]
    drops_first_space = model.vocabulary.drops_first_space and not chat.conversation.continue_final_message
    return replace(spec, jobs=jobs, reply=chat.rules, drops_first_space=drops_first_space)


def _callable_functions(conversation: Conversation) -> tuple[str, dict[str, Function]]:
    """Whether calls are none, auto or required, and the functions that may be called, by their request fields."""
    offered = {tool.name for tool in conversation.tools}
    if len(offered) < len(conversation.tools):
        raise invalid("tools", "two functions have the same name")
    mode, names = conversation.tool_choice.mode, conversation.tool_choice.names
    allowed = offered if names is None else set(names)
    if mode == "none":
        allowed = set()
    if unknown := allowed - offered:
        raise invalid("tool_choice", f"'tools' has no function named '{min(unknown)}'")
    if mode == "required" and not allowed:
        raise invalid("tool_choice", "required needs at least one function in 'tools'")
    functions = {}
    for tool in conversation.tools:
        if tool.name in allowed:
            grammar = tool.definition.grammar if isinstance(tool.definition, CustomTool) else None
            if mode == "required" and grammar and grammar.syntax == "lark":
                advice = "use a regex, or set 'tool_choice' to auto"
                raise invalid(tool.origin, f"a Lark grammar cannot be enforced: {advice}")
            functions[tool.origin] = tool.as_function()
    return mode, functions


def _variables(conversation: Conversation) -> Json:
    effort, thinking = conversation.reasoning_effort, conversation.thinking
    if thinking is None and effort:  # Most templates know only this switch.
        thinking = effort != "none"
    variables = {"reasoning_effort": effort, "verbosity": conversation.verbosity, "enable_thinking": thinking}
    return {name: value for name, value in variables.items() if value is not None} | conversation.chat_template_kwargs


def _check_free_choice(call_format: CallFormat | None) -> None:
    if call_format is None:
        problem = "The format of this model's tool calls is not known: serve it with --tool-call-parser"
        message = f"{problem}, or set 'tool_choice' to required, to a function or to none."
        raise ApiError(400, message, param="tools", code="tools_not_supported")


def _grammar(
    model: ServedModel, conversation: Conversation, functions: dict[str, Function], rules: ReplyRules, may_think: bool
) -> Grammar | None:
    if (form := conversation.options.response_format) and not rules.forced:
        return build_grammar(
            model.vocabulary,
            form.definition,
            functions,
            rules,
            may_think=may_think,
            strict=form.strict,
            field=form.origin,
        )
    return build_grammar(model.vocabulary, None, functions, rules, may_think=may_think) if rules.holds_calls else None
