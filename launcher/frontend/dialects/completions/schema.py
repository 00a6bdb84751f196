"""What the body of a chat or text completion may hold, whatever the model."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from typing_extensions import Self

from launcher.frontend.dialects.completions.messages import Message
from launcher.frontend.dialects.schema import (
    MAX_MESSAGES,
    Effort,
    OptionFields,
    StopOrStops,
    TemplateFields,
    TokenCount,
    Verbosity,
)
from launcher.frontend.errors import invalid
from launcher.frontend.fields import INT32_END, JsonObject, well_formed
from launcher.frontend.prompt.tool_fields import (
    MAX_TOOLS,
    ChosenTool,
    Function,
    NamedChoice,
    ResponseFormat,
    Tool,
    ToolChoice,
)
from launcher.frontend.spec import MAX_CHOICES

MAX_N = 128
MAX_TOP_LOGPROBS = 20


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


Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Prompt = Annotated[str, Field(min_length=1)] | Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
_Prompts = _Prompt | Annotated[list[_Prompt], Field(min_length=1, max_length=MAX_CHOICES)]
_FalseAsNull = BeforeValidator(
    lambda value: None if value is False else value, json_schema_input_type=Alternatives | Literal[False]
)


_FunctionCall = Annotated[Literal["none", "auto"] | ChosenTool, WrapValidator(_mode_or_function)]


class StreamOptions(JsonObject):
    include_usage: bool = False


class GenerationBody(OptionFields):
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    stop: StopOrStops = Field([])
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    prompt_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None


class CompletionBody(GenerationBody):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts, json_schema_input_type=_Prompts)]
    logprobs: Annotated[Alternatives | None, _FalseAsNull] = None
    echo: bool = False
    add_special_tokens: bool = True
    max_tokens: int | None = Field(None, ge=0, lt=INT32_END, description="0 needs `echo`.")


class ChatBody(GenerationBody, TemplateFields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    functions: list[Function] = Field([], max_length=MAX_TOOLS, fail_fast=True, description="The older `tools`.")
    function_call: _FunctionCall = Field("auto", description="The older `tool_choice`.")

    @model_validator(mode="after")
    def _older_choice_as_newer(self) -> Self:
        if self.functions and self.tools:
            raise invalid("functions", "it is the older form of 'tools': give only one of the two")
        if not self.functions:
            if isinstance(self.function_call, ChosenTool):
                raise invalid("function_call", "it needs 'functions': with 'tools', use 'tool_choice'")
            return self
        self.parallel_tool_calls = False
        if "function_call" in self.model_fields_set:
            call = self.function_call
            self.tool_choice = call if isinstance(call, str) else NamedChoice(type="function", function=call)
        return self
