"""What the API knows of the model: its tokenizer, chat template, end tokens and sampling defaults."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateSyntaxError

from ipc.errors import Refused
from launcher.frontend.errors import ApiError
from launcher.frontend.fields import validate
from launcher.frontend.prompt.fitting import try_question
from launcher.frontend.prompt.media.prompt import Media
from launcher.frontend.prompt.template import ChatTemplate
from launcher.frontend.reply.formats import CallFormat, choose_format
from launcher.frontend.request import SamplingFields
from launcher.frontend.vocabulary import Vocabulary
from launcher.protocol.front_ends import ModelTexts
from launcher.protocol.models import FIRST_MODEL
from worker.models.images import load_preprocessor

log = logging.getLogger(__name__)

# Settings of generation_config.json that are not implemented, each with the value that asks for nothing.
_UNUSED_SETTINGS: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "suppress_tokens": [],
    "typical_p": 1,
}


@dataclass(frozen=True)
class ServedModel:
    name: str
    vocab_size: int
    max_model_len: int
    vocabulary: Vocabulary
    template: ChatTemplate | None
    tool_template: ChatTemplate | None  # for a chat with tools
    call_format: CallFormat | None
    media: Media
    takes_images: bool
    end_tokens: list[int]
    sampling_defaults: dict[str, Any]  # a value for each of `SamplingFields`
    aliases: Sequence[str] = ()
    system_fingerprint: str = ""
    number: int = FIRST_MODEL  # see `ModelSpec`

    @property
    def names(self) -> list[str]:
        return [self.name, *self.aliases]


def load_model(texts: ModelTexts) -> ServedModel:
    """Blocks. Raises `Refused`."""
    vocabulary, config = _load_vocabulary(texts), texts.config
    generation_config, configured = json.loads(texts.generation_config), texts.configured_tokens
    # Special_tokens_map.json may overrule the config's special tokens, but only with tokens that the vocabulary has.
    special_tokens = {
        role: configured.get(role, text) if vocabulary.id_of(text) is None else text
        for role, text in texts.named_tokens.items()
    }
    end_tokens = _end_tokens(config, "config.json") | _end_tokens(generation_config, "generation_config.json")
    if not end_tokens and isinstance(config.get("text_config"), dict):
        end_tokens = _end_tokens(config["text_config"], "config.json")
    for tokens in (configured, special_tokens):
        if "eos_token" in tokens and (token_id := vocabulary.id_of(tokens["eos_token"])) is not None:
            end_tokens.add(token_id)
    templates = {name: _compile(origin, source, special_tokens) for name, (origin, source) in texts.templates.items()}
    tool_template = templates.get("tool_use", templates.get("default"))
    preprocessor = load_preprocessor(config, lambda text: vocabulary.encode(text, add_special_tokens=False).ids)
    if texts.number != FIRST_MODEL and "default" in templates:  # An update's trial on the workers has no chat in it.
        _check_template(templates["default"], takes_images=preprocessor is not None)
    return ServedModel(
        name=texts.names[0],
        vocab_size=texts.vocab_size,
        max_model_len=texts.max_model_len,
        vocabulary=vocabulary,
        template=templates.get("default"),
        tool_template=tool_template,
        call_format=choose_format(texts.tool_call_parser, tool_template),
        media=Media(preprocessor, texts.media_domains),
        takes_images=preprocessor is not None,
        end_tokens=sorted(token_id for token_id in end_tokens if 0 <= token_id < texts.vocab_size),
        sampling_defaults=_sampling_defaults(generation_config),
        aliases=texts.names[1:],
        system_fingerprint=texts.system_fingerprint,
        number=texts.number,
    )


def _check_template(template: ChatTemplate, *, takes_images: bool) -> None:
    """An update must not take chat away from a cluster's clients."""
    if not template.takes_messages:
        raise Refused("Its chat template never reads `messages`: give another with --chat-template.")
    try:
        try_question(template, takes_images=takes_images)
    except ApiError as error:
        raise Refused(f"Its chat template fails on a plain question. {error}") from None


def _load_vocabulary(texts: ModelTexts) -> Vocabulary:
    try:
        return Vocabulary(texts.tokenizer)
    except Exception as error:  # Before 1.0, the library raises nothing narrower.
        raise Refused(f"{texts.folder}/tokenizer.json is not a usable tokenizer: {error}.") from None


def _end_tokens(settings: dict[str, Any], file_name: str) -> set[int]:
    value = settings.get("eos_token_id")
    if value is None:
        return set()
    token_ids = value if isinstance(value, list) else [value]
    if any(type(token_id) is not int for token_id in token_ids):
        raise Refused(f"eos_token_id in {file_name} must be a token id or a list of them.")
    return set(token_ids)


def _sampling_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    for name, neutral in _UNUSED_SETTINGS.items():
        if generation_config.get(name) not in (None, neutral):
            log.warning("generation_config.json sets %s, which Paddock does not apply.", name)
    greedy = {"temperature": 0} if generation_config.get("do_sample") is False else {}
    try:
        return validate(SamplingFields, generation_config | greedy).model_dump()
    except ApiError as error:
        raise Refused(f"generation_config.json cannot be used: {error}") from None


def _compile(origin: str, source: str, special_tokens: dict[str, str]) -> ChatTemplate:
    try:
        template = ChatTemplate(source, special_tokens)
    except TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {error.message}".rstrip(".")
        raise Refused(f"The chat template from {origin} does not compile ({problem}).") from None
    if not template.takes_messages:
        log.warning("The chat template from %s never reads `messages`, so the model will see none.", origin)
    return template
