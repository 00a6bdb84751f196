"""Reads settings as vLLM and FastDeploy would, though Paddock may not know them."""

import os
import re
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from launcher.cli.hints import looks_like_model
from launcher.cli.migration.peers import SHORT_FLAGS, SWITCH
from launcher.settings.config import REPEATABLE, SECRETS, Config, is_switch
from launcher.settings.config_file import parse_config_file

_FLAG = re.compile(r"(--?)(O(?=\d)|[A-Za-z][\w-]*)(?:\.([\w.-]+))?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Given:
    written: str  # the flag, or the key of a file
    name: str  # empty for a word that belongs to no flag
    value: Any
    is_flag: bool


@dataclass(frozen=True)
class _Flag:
    written: str
    name: str
    key: str | None  # vLLM sets one key of a JSON object with `--flag.key value`.
    takes_value: bool
    words: list[str]  # the bare ones after it

    @property
    def value_count(self) -> int:
        """How many of `words` Paddock would take for its value."""
        return 1 if self.takes_value else 0


def read_file(path: Path) -> list[Given]:
    return [Given(name, name, value, False) for name, value in parse_config_file(path).items()]


def read_words(words: list[str], own_flags: dict[str, bool]) -> tuple[list[Given], list[str]]:
    """The settings, and the words of `own_flags`: the command's other flags, each with whether it takes a value."""
    first_words, flags = _split(words, own_flags)
    model = first_words[0] if first_words else _take_model(flags)
    given = {"MODEL": Given("MODEL", "model", model, True)} if model else {}
    strays = first_words[1:]
    own_words = {}  # A flag's last value wins.
    for each in flags:
        name, values = each.name, each.words
        if each.written in own_flags:
            own_words[each.written] = [each.written, *values[: each.value_count]]
            strays += values[each.value_count :]
            continue
        value: Any = values
        if len(values) <= 1 and name not in REPEATABLE:
            value = values[0] if values else True  # A flag with no value is a switch that is on.
        if name.startswith("no_"):
            name, value = name.removeprefix("no_"), False
        earlier = given[name].value if name in given else None
        if each.key:
            value = (earlier if isinstance(earlier, dict) else {}) | {each.key.replace("-", "_"): value}
        elif name in REPEATABLE and isinstance(earlier, list):
            value = earlier + values
        given[name] = Given(each.written, name, value, True)
    settings = [*given.values(), *(Given(word, "", word, True) for word in strays)]
    return settings, list(chain(*own_words.values()))


def _split(words: list[str], own_flags: dict[str, bool]) -> tuple[list[str], list[_Flag]]:
    """The words before any flag, and the flags."""
    first_words: list[str] = []
    flags = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            first_words += rest
        elif match := _FLAG.fullmatch(_with_equals_sign(word, own_flags)):
            written, name = match[1] + match[2], SHORT_FLAGS.get(match[2], match[2].replace("-", "_"))
            takes_value = own_flags.get(written, not (is_switch(name) or SWITCH.match(name)))
            values = [match[4].removeprefix("=")] if match[4] else []
            if takes_value and not values and (written in own_flags or name in Config.model_fields):
                values = list(islice(rest, 1))  # Even if it looks like a flag, as a key may.
            flags.append(_Flag(written, name, match[3], takes_value, values))
        else:
            (flags[-1].words if flags else first_words).append(word)
    return first_words, flags


def _with_equals_sign(word: str, own_flags: dict[str, bool]) -> str:
    """A short flag may have its value attached: -iFILE becomes -i=FILE."""
    short_flag, attached = word[:2], word[2:]
    return f"{short_flag}={attached}" if short_flag in own_flags and attached else word


def _take_model(flags: list[_Flag]) -> str | None:
    """MODEL may follow any flag, and so may a second value of that flag."""
    followed = [each for each in flags if len(each.words) > each.value_count]
    if not followed or any(each.name == "model" for each in flags):
        return None
    last = next((each for each in reversed(followed) if looks_like_model(each.words[-1])), followed[-1])
    word = last.words.pop()
    return word if last.name not in SECRETS or os.path.isdir(word) else "MODEL"  # It may be a second key.
