"""Reads the files from which front ends serve a model: its tokenizer, chat templates and sampling defaults."""

import json
from pathlib import Path
from typing import Any

from ipc.errors import Refused
from launcher.protocol.front_ends import ModelTexts
from launcher.settings.config import Config
from worker.models.fields import read_settings, read_text
from worker.models.images import with_image_settings
from worker.models.tokenizer_files import named_tokens, read_tokenizer, tokenizer_settings

_USED_TEMPLATES = ("default", "tool_use")


def read_texts(
    settings: Config, folder: Path, config: dict[str, Any], vocab_size: int, system_fingerprint: str = ""
) -> ModelTexts:
    """`config` is config.json. Raises `Refused`."""
    assert settings.max_model_len
    return ModelTexts(
        names=settings.model_names,
        system_fingerprint=system_fingerprint,
        vocab_size=vocab_size,
        max_model_len=settings.max_model_len,
        folder=str(folder),
        tokenizer=read_tokenizer(folder, vocab_size),
        config=with_image_settings(folder, config),
        generation_config=json.dumps(read_settings(folder / "generation_config.json")),
        configured_tokens=named_tokens(read_settings(folder / "tokenizer_config.json")),
        named_tokens=named_tokens(tokenizer_settings(folder)),
        templates=_read_templates(settings.chat_template, folder),
        tool_call_parser=settings.tool_call_parser,
        media_domains=settings.allowed_media_domains,
    )


def _read_templates(flag: str | None, folder: Path) -> dict[str, list[str]]:
    templates = {}
    for name, (origin, source) in _find_templates(flag, folder).items():
        if name not in _USED_TEMPLATES:
            continue
        if not isinstance(source, str):
            raise Refused(f"The chat_template in {origin} is not a template; give one with --chat-template.")
        templates[name] = [origin, source]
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
