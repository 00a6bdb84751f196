"""vLLM's /tokenize and /detokenize."""

from typing import Annotated, Any

from pydantic import Field, model_validator
from typing_extensions import Self

from launcher.frontend.dialects.completions import messages as chat
from launcher.frontend.dialects.completions.exchanges import neutral_tools
from launcher.frontend.dialects.exchange import CountExchange
from launcher.frontend.dialects.parsing import parse
from launcher.frontend.dialects.schema import MAX_MESSAGES, TemplateFields
from launcher.frontend.errors import invalid
from launcher.frontend.fields import Json, JsonObject, Text
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.tokens import MAX_COUNTED_TOKENS, check_token_ids
from launcher.frontend.prompt.tool_fields import MAX_TOOLS, Tool
from launcher.frontend.reply.text import Detokenizer
from launcher.frontend.request import Continuation, Conversation, Options
from launcher.frontend.spec import check_model_name


class TokenizeBody(TemplateFields):
    model: Text | None = None
    prompt: Text | None = None
    messages: list[chat.Message] | None = Field(None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    add_special_tokens: bool = Field(False, description="For `prompt`, the default is true.")
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        sources = [each for each in (self.prompt, self.messages) if each is not None]
        if len(sources) != 1:
            raise invalid("prompt", "give either it or 'messages'")
        return self


class DetokenizeBody(JsonObject):
    model: Text | None = None
    tokens: Annotated[list[Any], Field(json_schema_extra={"items": {"type": "integer", "minimum": 0}})]


class Tokenize(CountExchange):
    def __init__(self, data: bytes) -> None:
        body = parse(TokenizeBody, data)
        self._spells = body.return_token_strs
        options = Options(model=body.model)
        if body.messages is None:
            adds = body.add_special_tokens or "add_special_tokens" not in body.model_fields_set
            self.request = Continuation([body.prompt or ""], options, add_special_tokens=adds)
            return
        self.request = Conversation(
            messages=[message.neutral(f"messages[{index}]") for index, message in enumerate(body.messages)],
            options=options,
            tools=neutral_tools(body.tools),
            **body.template_settings(),
        )

    def reply(self, model: ServedModel, tokens: list[int]) -> Json:
        spellings = list(map(model.vocabulary.spelling_of, tokens)) if self._spells else None
        return {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens, "token_strs": spellings}


def detokenize(model: ServedModel, data: bytes) -> Json:
    body = parse(DetokenizeBody, data)
    check_model_name(model, body.model)
    if len(body.tokens) > (most := max(MAX_COUNTED_TOKENS, model.max_model_len)):
        raise invalid("tokens", f"there may be at most {most:,}")
    check_token_ids(model, body.tokens, "tokens")
    vocabulary = model.vocabulary
    detokenizer = Detokenizer(vocabulary, vocabulary.special_ids, drops_first_space=vocabulary.drops_first_space)
    return {"prompt": "".join(map(detokenizer.push, body.tokens)) + detokenizer.flush()}
