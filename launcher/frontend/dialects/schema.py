"""The fields that a body may hold in every dialect, and the pieces from which each dialect builds its schema."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, WrapValidator, field_validator, model_validator
from typing_extensions import Self

from launcher.frontend.dialects.guided import GuidedFields
from launcher.frontend.errors import invalid
from launcher.frontend.fields import INT32_END, JsonObject, PlainJson, Text, well_formed
from launcher.frontend.prompt.token_rules import MAX_BAD_WORDS, MAX_STOP_TOKENS
from launcher.frontend.request import AnswerFormat, Options, SamplingFields
from launcher.protocol.tenants import MAX_SALT_CHARACTERS

MAX_MESSAGES = 4096
MAX_CONTENT_PARTS = 256
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_BIASED_TOKENS = 1024


def _few_enough(bias: object) -> object:
    """Pydantic would count them only after it had gone through them all."""
    if isinstance(bias, dict) and len(bias) > MAX_BIASED_TOKENS:
        raise ValueError(f"it may have at most {MAX_BIASED_TOKENS} tokens")
    return bias


TokenCount = Annotated[int, Field(ge=1, lt=INT32_END)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOP_STRINGS)]
StopOrStops = Annotated[
    Stops,
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=Stop | Stops),
]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


class OptionFields(SamplingFields, GuidedFields):
    """What every dialect takes under the same names, whether or not its own API has them."""

    model: Text | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: Annotated[dict[str, Any], Field(max_length=MAX_BIASED_TOKENS), BeforeValidator(_few_enough)] = Field({})
    stream: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field("", max_length=MAX_SALT_CHARACTERS)
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    min_tokens: int = Field(0, ge=0, lt=INT32_END)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOP_TOKENS, fail_fast=True)
    include_stop_str_in_output: bool = False
    bad_words: list[Text] = Field([], max_length=MAX_BAD_WORDS, fail_fast=True)
    bad_words_token_ids: list[int] = Field([], max_length=MAX_BAD_WORDS, fail_fast=True)
    truncate_prompt_tokens: int | None = Field(None, ge=-1, lt=INT32_END)

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_some(cls, kept: int) -> int:
        if not kept:
            raise ValueError("it must be 1 or more, or -1 for as many as fit")
        return kept

    def options(self, own_format: AnswerFormat | None = None) -> Options:
        return Options(
            model=self.model,
            sampling={name: getattr(self, name) for name in self.model_fields_set & SamplingFields.model_fields.keys()},
            seed=self.seed,
            logit_bias=self.logit_bias,
            stream=self.stream,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
            priority=self.priority,
            min_tokens=self.min_tokens,
            stop_token_ids=self.stop_token_ids,
            includes_stop=self.include_stop_str_in_output,
            bad_words=self.bad_words,
            bad_words_token_ids=self.bad_words_token_ids,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            response_format=self.answer_format(own_format),
        )


class TemplateFields(JsonObject):
    """The same, for each dialect that has a conversation."""

    chat_template_kwargs: PlainJson = Field({})
    mm_processor_kwargs: PlainJson = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @model_validator(mode="after")
    def _ends_one_way(self) -> Self:
        if (
            self.continue_final_message
            and self.add_generation_prompt
            and "add_generation_prompt" in self.model_fields_set
        ):
            raise invalid("continue_final_message", "it needs 'add_generation_prompt' to be false or left out")
        return self

    def template_settings(self) -> dict[str, Any]:
        """For a `Conversation`, which has the same names."""
        return {name: getattr(self, name) for name in TemplateFields.model_fields}


class Hosted(JsonObject):
    """A tool that a provider runs, such as web search, or its trace in a history. It is left out."""

    type: str = Field(max_length=128)


def by_type(
    *kinds: type[JsonObject], hosted: str = "", refused: Mapping[str, str] = {}, words: Sequence[str] = ()
) -> WrapValidator:
    """Validates an object as the kind that its `type` names. Pydantic's own unions put their tags in an error's path.

    A type that matches the pattern `hosted` becomes `Hosted`. A type in `refused` is refused with the reason given
    there. A string in `words` is accepted in place of an object.
    """
    table: dict[str | None, type[JsonObject]] = {}
    for kind in kinds:
        field = kind.model_fields["type"]
        table |= dict.fromkeys([*get_args(field.annotation), *([] if field.is_required() else [None])], kind)
    expected = f"an object whose 'type' is {' or '.join(filter(None, table))}"

    def choose(value: object, _union: object) -> object:
        if value in words:
            return value
        if isinstance(value, dict) and isinstance(name := value.get("type"), str | None):
            if name in table:
                return table[name].model_validate(value)
            if name and name in refused:
                raise ValueError(refused[name])
            if name and re.fullmatch(hosted, name, re.ASCII):
                return Hosted.model_validate(value)
        raise ValueError(f"it must be {', '.join([*words, f'or {expected}']) if words else expected}")

    return WrapValidator(choose)


def text_as_list(field: str, **others: str) -> Callable[[object], object]:
    """A validator for a list that may be given as a text. The text becomes `field` of the list's only item."""

    def listed(value: object) -> object:
        return [{**others, field: well_formed(value)}] if isinstance(value, str) else value

    return listed
