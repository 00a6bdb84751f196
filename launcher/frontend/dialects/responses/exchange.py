"""From the body of a request for a response to a conversation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from launcher.frontend.dialects.exchange import ChatExchange, Formatter, StreamedRefusal, to_json
from launcher.frontend.dialects.parsing import parse_leniently
from launcher.frontend.dialects.responses import schema
from launcher.frontend.dialects.responses.formatter import ResponseFormatter, ResponseWriter
from launcher.frontend.dialects.schema import Hosted
from launcher.frontend.errors import ApiError, ContextOverflow, invalid
from launcher.frontend.fields import Json
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.tool_fields import MAX_TOOLS, CustomFormat, CustomGrammar, CustomTool, Function
from launcher.frontend.request import AnswerFormat, Call, Conversation, Image, Message, Tool, ToolChoice
from launcher.frontend.spec import RequestSpec

_FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens"}

_Offered = tuple[str, str, schema.FunctionTool | schema.FreeFormTool]  # a tool's field, its namespace, and the tool


class CreateResponse(ChatExchange):
    def __init__(self, data: bytes) -> None:
        body, self.unknown = parse_leniently(schema.ResponsesBody, data)
        offered = list(_offered(body))
        if len(offered) > MAX_TOOLS:
            raise invalid("tools", f"there may be at most {MAX_TOOLS}, counting those in namespaces")
        self.left_out = [each.type for each in (*body.tools, *body.input) if isinstance(each, Hosted)]
        self._namespaced = {_flat_name(space, tool.name): (space, tool.name) for _, space, tool in offered if space}
        self._model_name = body.model or ""
        self._repeated = to_json(_repeated(body))
        text = body.text or schema.TextConfig()
        self.conversation = Conversation(
            messages=_messages(body),
            options=replace(
                body.options(_answer_format(text.format)),
                max_tokens=body.max_output_tokens,
                clamps_max_tokens=True,
                stops=body.stop,
                repeated_bytes=len(self._repeated),
            ),
            tools=[_tool(*each) for each in offered],
            tool_choice=_tool_choice(body),
            reasoning_effort=body.reasoning.effort if body.reasoning else None,
            verbosity=text.verbosity,
            **body.template_settings(),
        )

    def field_names(self) -> Mapping[str, str]:
        return {**super().field_names(), **_FIELD_NAMES}

    def refusal(self, error: ApiError) -> ApiError:
        """Codex knows that the context is full only from a stream that fails, which is how OpenAI tells it."""
        error = super().refusal(error)
        if isinstance(error, ContextOverflow) and self.conversation.options.stream:
            return StreamedRefusal(error, ResponseWriter(self._model_name, self._repeated).failure(error))
        return error

    def formatter(self, model: ServedModel, spec: RequestSpec) -> Formatter:
        return ResponseFormatter(ResponseWriter(model.name, self._repeated), spec, self._namespaced)


def _repeated(body: schema.ResponsesBody) -> Json:
    """What a response repeats of its request."""
    given = body.model_dump(include={"tool_choice", "text"}, by_alias=True, exclude_none=True)
    return {
        **body.model_dump(
            include={"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
        ),
        **{name: getattr(body, name) if name in body.model_fields_set else None for name in ("temperature", "top_p")},
        "tools": [tool.model_dump(exclude_none=True) for tool in body.tools if not isinstance(tool, Hosted)],
        "tool_choice": given["tool_choice"],
        "text": {"format": {"type": "text"}} | given.get("text", {}),
        "previous_response_id": None,
        "background": False,
        "store": False,
        "truncation": "disabled",
    }


def _answer_format(form: schema.TextFormat | None) -> AnswerFormat | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_object" or form.definition is None:
        return AnswerFormat({"type": "object"}, origin="text.format")
    return AnswerFormat(form.definition, bool(form.strict), "text.format")


# Items


def _messages(body: schema.ResponsesBody) -> list[Message]:
    messages = [Message("system", "instructions", [body.instructions])] if body.instructions else []
    for index, item in enumerate(body.input):
        origin = f"input[{index}]"
        if isinstance(item, schema.OutputItem):
            messages.append(Message("tool", origin, _content(item.output, f"{origin}.output"), call_id=item.call_id))
        elif isinstance(item, schema.MessageItem) and item.role != "assistant":
            messages.append(Message(item.role, origin, _content(item.content, f"{origin}.content")))
        elif not isinstance(item, Hosted):
            _add_to_answer(messages, item, origin)
    if all(message.origin == "instructions" for message in messages):  # Codex probes a server with no input.
        messages.append(Message("user", "input"))
    return messages


def _add_to_answer(
    messages: list[Message], item: schema.MessageItem | schema.ReasoningItem | schema.CallItem, origin: str
) -> None:
    """Join one answer's items into one message again, so that the prompt starts with the tokens that are cached."""
    if isinstance(item, schema.ReasoningItem) and not (item.content or item.summary):
        return  # Another server encrypted it.
    last = messages[-1] if messages and messages[-1].role == "assistant" else None
    if isinstance(item, schema.ReasoningItem):
        thought = "".join(part.text for part in item.content) or "\n\n".join(part.text for part in item.summary)
        messages.append(Message("assistant", origin, reasoning=thought))
        return
    if last is None or (isinstance(item, schema.MessageItem) and last.content and not last.calls):
        messages.append(last := Message("assistant", origin))
    if isinstance(item, schema.MessageItem):
        last.content += _content(item.content, f"{origin}.content")
    elif item.type == "function_call":
        last.calls.append(Call.from_text(item.call_id, _flat_name(item.namespace, item.name), item.arguments))
    else:
        last.calls.append(Call.of_custom_tool(item.call_id, _flat_name(item.namespace, item.name), item.input))
    if last.calls and last.images:
        raise invalid(origin, "an answer with calls cannot have images")


def _content(parts: Sequence[schema.Part], origin: str) -> list[str | Image]:
    return [
        Image(part.image_url, f"{origin}[{index}].image_url") if isinstance(part, schema.ImagePart) else part.text
        for index, part in enumerate(parts)
    ]


# Tools


def _flat_name(namespace: str | None, name: str) -> str:
    """Models know no namespaces. Those of MCP servers may end with the separator already."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _offered(body: schema.ResponsesBody) -> Iterator[_Offered]:
    for index, tool in enumerate(body.tools):
        if isinstance(tool, schema.Namespace):
            yield from ((f"tools[{index}].tools[{inner}]", tool.name, each) for inner, each in enumerate(tool.tools))
        elif not isinstance(tool, Hosted):
            yield f"tools[{index}]", "", tool


def _tool(origin: str, namespace: str, tool: schema.FunctionTool | schema.FreeFormTool) -> Tool:
    name = _flat_name(namespace, tool.name)
    if len(name) > 128:
        raise invalid(f"{origin}.name", "with its namespace, it may have at most 128 characters")
    if isinstance(tool, schema.FunctionTool):
        given: Json = {field: getattr(tool, field) for field in tool.model_fields_set - {"type"}} | {"name": name}
        return Tool(Function.model_construct(**given), f"{origin}.parameters")
    custom = CustomTool(name=name, description=tool.description)
    if (form := tool.format) and form.type == "grammar":
        custom.format = CustomFormat(type="grammar", grammar=CustomGrammar.model_validate(form.model_dump()))
    return Tool(custom, f"{origin}.format")


def _tool_choice(body: schema.ResponsesBody) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, schema.NamedTool):
        return ToolChoice("required", frozenset([_flat_name(choice.namespace, choice.name)]), parallel=False)
    if isinstance(choice, schema.AllowedSubset):
        names = (_flat_name(each.namespace, each.name) for each in choice.tools if isinstance(each, schema.NamedTool))
        return ToolChoice(choice.mode, frozenset(names), parallel)
    return ToolChoice(choice, None, parallel)
