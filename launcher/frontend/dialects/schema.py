"""What a request's body may hold, whatever the model."""

import json
import json.scanner
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from typing_extensions import Self

from launcher.frontend.dialects.messages import Message
from launcher.frontend.errors import ApiError, invalid, printable
from launcher.frontend.fields import Json, JsonObject, PlainJson, Text, well_formed
from launcher.frontend.prompt.tool_fields import (
    MAX_TOOLS,
    ChosenTool,
    Function,
    NamedChoice,
    ResponseFormat,
    Tool,
    ToolChoice,
)
from launcher.settings.config import MAX_WORKERS

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_MESSAGES = 4096
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 1024
MAX_SALT_CHARACTERS = 1024
_MANY_VALUES = 20_000
_MOST_DIGITS = 4000
_INT32_END = 2**31

# These never change an answer.
IGNORED = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Where a route does not implement one of these, it takes only a value that asks for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "continue_final_message": [False],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_stop_str_in_output": [False],
    "min_tokens": [0],
    "modalities": [["text"]],
    "parallel_tool_calls": [True, False],
    "stop_token_ids": [[]],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(prompt: object) -> list[Any]:
    """Tell the four forms of `prompt` apart. Token ids are checked later, once their number is known to be sane."""
    if not isinstance(prompt, str | list):
        raise ValueError("it must be a string, a list of token ids, or a list of either")
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    if len(prompts) > MAX_CHOICES:
        raise ValueError(f"a request may hold at most {MAX_CHOICES} prompts")
    for each in prompts:
        if not isinstance(each, str | list):
            raise ValueError("each of several prompts must be a string or a list of token ids")
        if not each:
            raise ValueError("a prompt must not be empty")
        if isinstance(each, str):
            well_formed(each)
    return prompts


def _mode_or_function(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError('it must be none, auto or {"name": ...}') from None


def _few_enough(bias: object) -> object:
    """Pydantic would count them only after it had gone through them all."""
    if isinstance(bias, dict) and len(bias) > MAX_BIASED_TOKENS:
        raise ValueError(f"it may have at most {MAX_BIASED_TOKENS} tokens")
    return bias


TokenCount = Annotated[int, Field(ge=1, lt=_INT32_END)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOP_STRINGS)]
_Prompt = Annotated[str, Field(min_length=1)] | Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
_Prompts = _Prompt | Annotated[list[_Prompt], Field(min_length=1, max_length=MAX_CHOICES)]
_FalseAsNull = BeforeValidator(
    lambda value: None if value is False else value, json_schema_input_type=Alternatives | Literal[False]
)


_FunctionCall = Annotated[Literal["none", "auto"] | ChosenTool, WrapValidator(_mode_or_function)]


class SamplingFields(JsonObject):
    """The fields that a model's generation_config.json may give defaults for."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=_INT32_END)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)


class StreamOptions(JsonObject):
    include_usage: bool = False


class GenerationBody(SamplingFields):
    model: Text | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[Stops, BeforeValidator(_listed, json_schema_input_type=Stop | Stops)] = Field([])
    logit_bias: Annotated[dict[str, Any], Field(max_length=MAX_BIASED_TOKENS), BeforeValidator(_few_enough)] = Field({})
    stream: bool = False
    stream_options: StreamOptions | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field("", max_length=MAX_SALT_CHARACTERS)
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None

    def answer_schema(self) -> Json | None:
        return self.response_format.answer_schema() if self.response_format else None


class CompletionBody(GenerationBody):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts, json_schema_input_type=_Prompts)]
    logprobs: Annotated[Alternatives | None, _FalseAsNull] = None
    echo: bool = False
    max_tokens: int | None = Field(None, ge=0, lt=_INT32_END, description="0 needs `echo`.")


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: PlainJson = Field({})
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    mm_processor_kwargs: PlainJson = Field({})
    functions: list[Function] = Field([], max_length=MAX_TOOLS, fail_fast=True, description="The older `tools`.")
    function_call: _FunctionCall = Field("auto", description="The older `tool_choice`.")

    @model_validator(mode="after")
    def _functions_as_tools(self) -> Self:
        if self.functions and self.tools:
            raise invalid("functions", "it is the older form of 'tools': give only one of the two")
        if not self.functions:
            if isinstance(self.function_call, ChosenTool):
                raise invalid("function_call", "it needs 'functions': with 'tools', use 'tool_choice'")
            return self
        self.tools = [Tool(type="function", function=function) for function in self.functions]
        self.parallel_tool_calls = False
        if "function_call" in self.model_fields_set:
            call = self.function_call
            self.tool_choice = call if isinstance(call, str) else NamedChoice(type="function", function=call)
        return self


class RestartBody(JsonObject):
    name: str | None = Field(None, max_length=256)


class ScaleBody(JsonObject):
    data_parallel_size: int | None = Field(None, ge=0, le=MAX_WORKERS)
    prefill: int | None = Field(None, ge=0, le=MAX_WORKERS)
    decode: int | None = Field(None, ge=0, le=MAX_WORKERS)


Body = TypeVar("Body", bound=JsonObject)


def parse(kind: type[Body], data: bytes) -> Body:
    fields = _load_object(data)
    if type(best_of := fields.get("best_of")) is int and best_of == fields.get("n"):  # The best n of n are all of them.
        del fields["best_of"]
    known = kind.model_fields.keys() | IGNORED
    for name, value in fields.items():
        if value is None or name in known or _is_neutral(name, value):
            continue
        param = printable(name)
        raise ApiError(400, f"The parameter '{param}' is not supported.", param=param, code="unsupported_parameter")
    return validate(kind, fields)


def _is_neutral(name: str, value: object) -> bool:
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in NEUTRAL.get(name, ()))


def validate(kind: type[Body], fields: dict[str, Any]) -> Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as failure:
        error = failure.errors(include_input=False, include_url=False, include_context=False)[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    problem = error["msg"].removeprefix("Value error, ")
    raise invalid(printable(path.removeprefix(".")), problem[0].lower() + problem[1:])


def _load_object(data: bytes) -> dict[str, Any]:
    try:
        value = _load_json(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return value


def _load_json(text: str) -> object:
    decoder = json.JSONDecoder(parse_int=_integer)
    if sum(map(text.count, ",[{")) > _MANY_VALUES:  # The scanner in C would hold the GIL, and so every stream.
        decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def _integer(digits: str) -> int:
    """Python will not read thousands of digits. Cut short they are still out of range, so a refusal names the field."""
    return int(digits[:_MOST_DIGITS])
