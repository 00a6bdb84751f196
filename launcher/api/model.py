"""What the API knows of the model: its tokenizer, chat template, end tokens and sampling defaults."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from typing_extensions import Self

from ipc.errors import Refused
from launcher.api.errors import ApiError
from launcher.api.media.prompt import Media
from launcher.api.reply.formats import CallFormat, choose_format
from launcher.api.schema import SamplingFields, validate
from launcher.api.template import ChatTemplate
from launcher.api.vocabulary import Vocabulary
from launcher.config import Config
from launcher.model_files import ModelFiles
from worker.models.images import load_preprocessor

log = logging.getLogger(__name__)

# Settings of generation_config.json that are not implemented, each with the value that asks for nothing.
_UNUSED_SETTINGS: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "min_new_tokens": 0,
    "min_p": 0,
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
    call_format: CallFormat | None
    media: Media
    takes_images: bool
    end_tokens: list[int]
    sampling_defaults: dict[str, Any]  # a value for each of `SamplingFields`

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
        vocabulary = _load_vocabulary(folder / "tokenizer.json")
        tokenizer_config = _read_settings(folder / "tokenizer_config.json")
        generation_config = _read_settings(folder / "generation_config.json")
        special_tokens = _special_tokens(_read_settings(folder / "special_tokens_map.json"))
        special_tokens |= _special_tokens(tokenizer_config)

        end_tokens = _end_tokens(config, "config.json") | _end_tokens(generation_config, "generation_config.json")
        if "eos_token" in special_tokens and (token_id := vocabulary.id_of(special_tokens["eos_token"])) is not None:
            end_tokens.add(token_id)
        template = _load_template(chat_template, folder, tokenizer_config, special_tokens)
        preprocessor = load_preprocessor(folder, config)
        return cls(
            name=name,
            vocab_size=vocab_size,
            max_model_len=max_model_len,
            vocabulary=vocabulary,
            template=template,
            call_format=choose_format(tool_call_parser, template.source if template else ""),
            media=Media(preprocessor, max_model_len, list(media_domains)),
            takes_images=preprocessor is not None,
            end_tokens=sorted(token_id for token_id in end_tokens if 0 <= token_id < vocab_size),
            sampling_defaults=_sampling_defaults(generation_config),
        )


def load_served_model(config: Config, files: ModelFiles) -> ServedModel:
    return ServedModel.load(
        files.folder,
        name=config.served_model_name or config.model,
        vocab_size=files.vocab_size,
        max_model_len=files.max_model_len,
        config=files.config,
        chat_template=config.chat_template,
        tool_call_parser=config.tool_call_parser,
        media_domains=config.allowed_media_domains,
    )


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Refused(f"Cannot read {path}: it is not UTF-8 text.") from None


def _read_settings(path: Path) -> dict[str, Any]:
    """The object in a JSON file that a model may lack."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(_read_text(path))
    except ValueError as error:
        raise Refused(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise Refused(f"{path} must hold a JSON object.")
    return settings


def _load_vocabulary(path: Path) -> Vocabulary:
    if not path.exists():
        raise Refused(f"{path.parent} has no tokenizer.json, the only tokenizer format that Paddock reads.")
    try:
        return Vocabulary(_read_text(path))
    except ValueError as error:
        raise Refused(f"{path} is not a usable tokenizer: {error}.") from None


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its kind, each saved as a string or as an object with `content`."""
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)}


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


def _load_template(
    flag: str | None, folder: Path, tokenizer_config: dict[str, Any], special_tokens: dict[str, str]
) -> ChatTemplate | None:
    source: str | None
    if flag is not None:
        is_template = "{{" in flag or "{%" in flag
        origin, source = "--chat-template", flag if is_template else _read_template_file(flag)
    elif (path := folder / "chat_template.jinja").exists():
        origin, source = path.name, _read_text(path)
    elif saved := _read_settings(folder / "chat_template.json").get("chat_template"):
        origin, source = "chat_template.json", _default_template(saved)
    else:
        origin, source = "tokenizer_config.json", _default_template(tokenizer_config.get("chat_template"))
    if source is None:
        return None
    try:
        return ChatTemplate(source, special_tokens)
    except TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {error.message}".rstrip(".")
        raise Refused(f"The chat template from {origin} does not compile ({problem}).") from None


def _read_template_file(flag: str) -> str:
    try:
        return _read_text(Path(flag))
    except Refused as error:
        raise Refused(f"--chat-template takes a Jinja template or a file that holds one. {error}") from None


def _default_template(saved: object) -> str | None:
    if isinstance(saved, list):
        named = (each for each in saved if isinstance(each, dict) and each.get("name") == "default")
        saved = next((each.get("template") for each in named), None)
    if saved is not None and not isinstance(saved, str):
        raise Refused("The model's chat_template is not a template; give one with --chat-template.")
    return saved
