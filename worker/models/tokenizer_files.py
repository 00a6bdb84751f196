"""A folder's tokenizer, put together as transformers does it: tokenizer.json, amended by the files beside it."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from ipc.errors import Refused
from worker.models.fields import Config, read_settings, read_text, section

log = logging.getLogger(__name__)

CONFIG = "tokenizer_config.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_OWN_RULES = ("ernie4_5", "paddleocr_vl")  # Their published configs name Llama's class, but do not mean its rules.
_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*(?=\[)')


def read_tokenizer(folder: Path, vocab_size: int) -> str:
    """The text of a tokenizer.json that needs no other file. Raises `Refused`."""
    path = folder / "tokenizer.json"
    if not path.exists():
        raise Refused(f"{folder} has no tokenizer.json, the only tokenizer format that Paddock reads.")
    text, settings = read_text(path), tokenizer_settings(folder)
    try:
        # A worker takes no step while it parses a whole vocabulary, so that is done only if there is a change to make.
        found = _ADDED_TOKENS.search(text)
        saved = json.JSONDecoder().raw_decode(text, found.end())[0] if found else []
        changes = _changed_tokens(folder, settings, {token["content"]: token for token in saved})
        is_llama = settings.get("tokenizer_class") in _LLAMA_CLASSES and '"ByteLevel"' not in text
        is_llama = is_llama and read_settings(folder / "config.json").get("model_type") not in _OWN_RULES
        if not (changes or is_llama):
            return text
        tokenizer = json.loads(text)
        _add_tokens(tokenizer, changes, vocab_size)
        return json.dumps(tokenizer | (_llama_rules(settings) if is_llama else {}))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refused(
            f"{path}, with the tokens that other files add to it, is not a usable tokenizer: {error!r}."
        ) from None


def tokenizer_settings(folder: Path) -> Config:
    """Before tokenizer_config.json listed the added tokens, special_tokens_map.json had the last word."""
    settings = read_settings(folder / CONFIG)
    if "added_tokens_decoder" not in settings:
        settings |= read_settings(folder / "special_tokens_map.json")
    return _LLAMA_TOKENS | settings if settings.get("tokenizer_class") in _LLAMA_CLASSES else settings


def named_tokens(settings: Config) -> dict[str, str]:
    """The text of `bos_token` and its kind, by name."""
    return {name: token["content"] for name, token in _named(settings).items()}


def _named(settings: Config) -> dict[str, Config]:
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    named.pop("use_auth_token", None)  # Older releases saved the user's key to the hub.
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    # In the order in which transformers gives new ones their ids.
    order = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    return {name: token for name in [*order, *named] if (token := _special(named.get(name)))}


def _special(saved: object) -> Config | None:
    """A special token is saved as its text, or as an object with `content`."""
    token = saved if isinstance(saved, dict) else {"content": saved}
    return token | {"special": True} if isinstance(token.get("content"), str) else None


def _changed_tokens(folder: Path, settings: Config, saved: dict[str, Config]) -> list[Config]:
    """The added tokens that tokenizer.json lacks, or has with other flags."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    unnamed = filter(None, map(_special, extra)) if isinstance(extra, list) else ()
    special = {token["content"]: token for token in [*_named(settings).values(), *unnamed]}
    if "added_tokens_decoder" in settings:
        listed = [token | {"id": int(key)} for key, token in section(settings, "added_tokens_decoder", CONFIG).items()]
    else:
        ids = read_settings(folder / "added_tokens.json")
        listed = [{"content": text, "id": ids[text], "special": text in special} for text in ids if text not in saved]

    wanted = saved | {token["content"]: token for token in sorted(listed, key=lambda token: token["id"])}
    wanted |= {text: token for text, token in special.items() if text and text not in wanted}
    # No file can make a special token an ordinary one.
    always_special = {*named_tokens(settings).values(), *(text for text in saved if saved[text].get("special"))}
    tokens = [
        _with_flags(token) | ({"special": True} if text in always_special else {}) for text, token in wanted.items()
    ]
    return [token for token in tokens if token["content"] not in saved or token != _with_flags(saved[token["content"]])]


def _with_flags(token: Config) -> Config:
    flags = {flag: bool(token.get(flag, flag == "normalized" and not token.get("special"))) for flag in _FLAGS}
    return {"id": token.get("id"), "content": token["content"], **flags}


def _add_tokens(tokenizer: Config, tokens: list[Config], vocab_size: int) -> None:
    """A token that the vocabulary has keeps its id. A new one gets the next, whichever id it was listed with."""
    added = {token["content"]: token for token in tokenizer.get("added_tokens", [])}
    vocab = tokenizer["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}
    ids |= {text: token["id"] for text, token in added.items()}
    next_id, moved, left_out = max(ids.values()) + 1, [], []
    for token in tokens:
        text = token["content"]
        if (token_id := ids.get(text, next_id)) >= vocab_size:
            left_out.append(text)
            continue
        if token["id"] not in (None, token_id):
            moved.append(text)
        added[text] = added.get(text, {}) | token | {"id": token_id}
        if text not in ids:
            next_id += 1
    tokenizer["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    if moved:
        log.warning(
            "As in transformers, these added tokens do not get the ids that they are listed with: %.200r", moved
        )
    if left_out:
        log.warning("The model has no embeddings for these added tokens, so they are read as text: %.200r", left_out)


def _llama_rules(settings: Config) -> dict[str, Any]:
    """For Llama 2's class, the settings say where a space is put before text, whatever tokenizer.json says."""
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "never"
    if adds_space:
        scheme = "always" if settings.get("legacy") else "first"
    decoders: list[Config] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
