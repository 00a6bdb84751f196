"""From the bodies of the Messages API to conversations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.frontend.dialects.anthropic import schema
from launcher.frontend.dialects.anthropic.formatter import MessageFormatter
from launcher.frontend.dialects.exchange import ChatExchange, CountExchange, Formatter
from launcher.frontend.dialects.parsing import load_object, parse_leniently
from launcher.frontend.dialects.schema import Hosted
from launcher.frontend.errors import ApiError, ContextOverflow
from launcher.frontend.fields import Json, validate
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.media.data_urls import is_data_url
from launcher.frontend.prompt.tool_fields import Function
from launcher.frontend.request import AnswerFormat, Call, CallMode, Conversation, Image, Message, Tool, ToolChoice
from launcher.frontend.spec import RequestSpec

# Claude Code's first system block. It differs between requests, so nothing after it would ever be found in the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_CALL_MODES: dict[str, CallMode] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class CreateMessage(ChatExchange):
    def __init__(self, data: bytes) -> None:
        body, self.unknown = parse_leniently(schema.MessagesBody, data)
        blocks = [block for turn in body.messages for block in turn.content]
        self.left_out = [each.type for each in (*body.tools, *blocks) if isinstance(each, Hosted)]
        self.left_out += ["mcp_servers"] if body.mcp_servers else []
        conversation = _conversation(body)
        options = replace(
            conversation.options,
            max_tokens=body.max_tokens,
            clamps_max_tokens=True,
            stops=body.stop_sequences,
        )
        self.conversation = replace(conversation, options=options)

    def refusal(self, error: ApiError) -> ApiError:
        """Claude Code recognises a full context only by Anthropic's own wording."""
        if isinstance(error, ContextOverflow):
            message = f"prompt is too long: {error.prompt_tokens} tokens > {error.max_model_len - 1} maximum"
            return ApiError(400, message, param="messages", code=error.code)
        return super().refusal(error)

    def formatter(self, model: ServedModel, spec: RequestSpec) -> Formatter:
        return MessageFormatter(model.name, spec, self.conversation.options.max_tokens)


class CountTokens(CountExchange):
    def __init__(self, data: bytes) -> None:
        self.request = _conversation(validate(schema.CountTokensBody, load_object(data)))

    def reply(self, model: ServedModel, tokens: list[int]) -> Json:
        return {"input_tokens": len(tokens)}


def _conversation(body: schema.CountTokensBody) -> Conversation:
    choice = body.tool_choice or schema.ToolUse(type="auto")
    names = frozenset([choice.name]) if choice.type == "tool" and choice.name else None
    messages, settings = _messages(body), body.template_settings()
    if messages[-1].role == "assistant" and not messages[-1].calls:  # In this API, the answer continues such a message.
        settings["continue_final_message"] = True
    parallel = not (names or choice.disable_parallel_tool_use)
    return Conversation(
        messages=messages,
        options=body.options(_answer_format(body)),
        tools=[_tool(each, index) for index, each in enumerate(body.tools) if not isinstance(each, Hosted)],
        tool_choice=ToolChoice(_CALL_MODES[choice.type], names, parallel),
        thinking={"enabled": True, "disabled": False}.get(body.thinking.type) if body.thinking else None,
        reasoning_effort=body.output_config.effort if body.output_config else None,
        **settings,
    )


def _answer_format(body: schema.CountTokensBody) -> AnswerFormat | None:
    if body.output_config and body.output_config.format:
        return AnswerFormat(body.output_config.format.definition, True, "output_config.format")
    return AnswerFormat(body.output_format.definition, True, "output_format") if body.output_format else None


def _tool(tool: schema.ClientTool, index: int) -> Tool:
    given = {field: getattr(tool, field) for field in tool.model_fields_set & {"name", "description", "strict"}}
    return Tool(Function.model_construct(**given, parameters=tool.input_schema), f"tools[{index}].input_schema")


def _messages(body: schema.CountTokensBody) -> list[Message]:
    """A system entry in the history stays where it is.

    Moved to the front, each new one would change the start of the prompt, and the cached history would be of no use.
    """
    system: list[str | Image] = [text for block in body.system if (text := _without_billing_header(block.text))]
    messages = [Message("system", "system", system)] if system else []
    for index, turn in enumerate(body.messages):
        for message in _split(turn, f"messages[{index}]"):
            if messages and (last := messages[-1]).role == message.role and message.role in ("user", "assistant"):
                _join(last, message)
            else:
                messages.append(message)
    return messages


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _join(first: Message, second: Message) -> None:
    """In this API, neighbouring messages of one role are one turn."""
    first.content += ["\n\n", *second.content] if first.content and second.content else second.content
    first.calls += second.calls
    first.reasoning = first.reasoning or second.reasoning


def _split(turn: schema.Turn, origin: str) -> Iterator[Message]:
    """Each tool result becomes a message of its own. They come first, since they must follow their calls."""
    rest, has_results = Message(turn.role, origin), False
    for index, block in enumerate(turn.content):
        place = f"{origin}.content[{index}]"
        if isinstance(block, schema.ToolResultBlock):
            has_results = True
            content = _results(block.content, f"{place}.content")
            if block.is_error:
                content.insert(0, "Error: ")
            yield Message("tool", place, content, call_id=block.tool_use_id)
        elif isinstance(block, schema.ToolUseBlock):
            rest.calls.append(Call(block.id, block.name, block.input))
        elif isinstance(block, schema.ThinkingBlock):
            rest.reasoning = ((rest.reasoning or "") + block.thinking) or None
        elif not isinstance(block, Hosted):
            rest.content.append(_shown(block, place))
    if rest.content or not has_results:
        yield rest


def _results(blocks: Sequence[schema.Shown], origin: str) -> list[str | Image]:
    return [_shown(block, f"{origin}[{index}]") for index, block in enumerate(blocks)]


def _shown(block: schema.Shown, origin: str) -> str | Image:
    if isinstance(block, schema.TextBlock):
        return block.text
    if isinstance(block, schema.ToolReference):
        return f"{block.tool_name}\n"
    if isinstance(block, schema.DocumentBlock):
        return "".join(f"{text}\n\n" for text in (block.title, block.context, block.source.data) if text)
    if isinstance(source := block.source, schema.UrlSource):
        return Image(source.url, f"{origin}.source.url")
    # A large body's images were cut out (see data_urls.py), each leaving a data URL in its place. Other data needs no
    # media type in its URL, since a file's bytes tell its format.
    return Image(source.data if is_data_url(source.data) else f"data:;base64,{source.data}", f"{origin}.source.data")
