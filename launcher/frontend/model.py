"""What the API knows of the model: its tokenizer, chat template, end tokens and sampling defaults."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from typing_extensions import Self

from ipc.errors import Refused
from launcher.frontend.errors import ApiError
from launcher.frontend.fields import validate
from launcher.frontend.prompt.media.prompt import Media
from launcher.frontend.prompt.template import ChatTemplate
from launcher.frontend.reply.formats import CallFormat, choose_format
from launcher.frontend.request import SamplingFields
from launcher.frontend.vocabulary import Vocabulary
from launcher.model.files import ModelFiles
from launcher.settings.config import Config
from worker.models.fields import read_settings, read_text
from worker.models.images import load_preprocessor
from worker.models.tokenizer_files import named_tokens, read_tokenizer, tokenizer_settings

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

    @property
    def names(self) -> list[str]:
        return [self.name, *self.aliases]

    @classmethod
    def load(
        cls,
        folder: Path,
        *,
        name: str,
        vocab_size: int,
        max_model_len: int,
        config: dict[str, Any],
        chat_template: str | None,
        tool_call_parser: str | None = None,
        media_domains: Sequence[str] = (),
    ) -> Self:
        """Blocks. `config` is config.json; `chat_template` is a file's path or a template's text. Raises `Refused`."""
        vocabulary = _load_vocabulary(folder, vocab_size)
        generation_config = read_settings(folder / "generation_config.json")
        # The two differ where special_tokens_map.json overrules the config. It may not name a token that is none.
        configured = named_tokens(read_settings(folder / "tokenizer_config.json"))
        special_tokens = {
            role: configured.get(role, text) if vocabulary.id_of(text) is None else text
            for role, text in named_tokens(tokenizer_settings(folder)).items()
        }

        end_tokens = _end_tokens(config, "config.json") | _end_tokens(generation_config, "generation_config.json")
        if not end_tokens and isinstance(config.get("text_config"), dict):
            end_tokens = _end_tokens(config["text_config"], "config.json")
        for tokens in (configured, special_tokens):
            if "eos_token" in tokens and (token_id := vocabulary.id_of(tokens["eos_token"])) is not None:
                end_tokens.add(token_id)
        templates = _load_templates(chat_template, folder, special_tokens)
        tool_template = templates.get("tool_use", templates.get("default"))
        preprocessor = load_preprocessor(folder, config)
        return cls(
            name=name,
            vocab_size=vocab_size,
            max_model_len=max_model_len,
            vocabulary=vocabulary,
            template=templates.get("default"),
            tool_template=tool_template,
            call_format=choose_format(tool_call_parser, tool_template),
            media=Media(preprocessor, list(media_domains)),
            takes_images=preprocessor is not None,
            end_tokens=sorted(token_id for token_id in end_tokens if 0 <= token_id < vocab_size),
            sampling_defaults=_sampling_defaults(generation_config),
        )


def load_served_model(config: Config, files: ModelFiles) -> ServedModel:
    name, *aliases = config.model_names
    model = ServedModel.load(
        files.folder,
        name=name,
        vocab_size=files.vocab_size,
        max_model_len=files.max_model_len,
        config=files.config,
        chat_template=config.chat_template,
        tool_call_parser=config.tool_call_parser,
        media_domains=config.allowed_media_domains,
    )
    return replace(model, aliases=aliases, system_fingerprint=files.system_fingerprint)


def _load_vocabulary(folder: Path, vocab_size: int) -> Vocabulary:
    tokenizer_json = read_tokenizer(folder, vocab_size)
    try:
        return Vocabulary(tokenizer_json)
    except Exception as error:  # Before 1.0, the library raises nothing narrower.
        raise Refused(f"{folder / 'tokenizer.json'} is not a usable tokenizer: {error}.") from None


def _end_tokens(settings: dict[str, Any], file_name: str) -> set[int]:
    value = settings.get("eos_token_id")
    token_ids = [] if value is None else value if isinstance(value, list) else [value]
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


def _load_templates(flag: str | None, folder: Path, special_tokens: dict[str, str]) -> dict[str, ChatTemplate]:
    templates = {}
    for name, (origin, source) in _find_templates(flag, folder).items():
        if name not in ("default", "tool_use"):
            continue
        if not isinstance(source, str):
            raise Refused(f"The chat_template in {origin} is not a template; give one with --chat-template.")
        try:
            templates[name] = ChatTemplate(source, special_tokens)
        except TemplateSyntaxError as error:
            problem = f"line {error.lineno}: {error.message}".rstrip(".")
            raise Refused(f"The chat template from {origin} does not compile ({problem}).") from None
        if not templates[name].takes_messages:
            log.warning("The chat template from %s never reads `messages`, so the model will see none.", origin)
    return templates


def _find_templates(flag: str | None, folder: Path) -> dict[str, tuple[str, object]]:
    """Each template's origin and text, by its name. All come from the first place that has any."""
    if flag is not None:
        return {"default": ("--chat-template", flag if "{{" in flag or "{%" in flag else _read_template_file(flag))}
    paths = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    if found := {name: path for name, path in paths.items() if path.exists()}:
        return {name: (path.name, read_text(path)) for name, path in found.items()}
    for origin in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if saved := read_settings(folder / origin).get("chat_template"):
            if isinstance(saved, list):
                saved = {str(each.get("name")): each.get("template") for each in saved if isinstance(each, dict)}
            named = saved if isinstance(saved, dict) else {"default": saved}
            return {name: (origin, source) for name, source in named.items()}
    return {}


def _read_template_file(flag: str) -> str:
    try:
        return read_text(Path(flag))
    except Refused as error:
        raise Refused(f"--chat-template takes a Jinja template or a file that holds one. {error}") from None
