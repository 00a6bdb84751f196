"""Reads the YAML file of `--config`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ipc.errors import Refused
from launcher.settings.config import REPEATABLE, Config, make_config

CONFIG_VERSION = 1


def read_config_file(path: Path) -> dict[str, Any]:
    settings = parse_config_file(path)
    try:
        make_config({"model": "given elsewhere"} | settings)
    except Refused as error:
        raise Refused(f"In the config file {path}: {error}") from None
    return settings


def parse_config_file(path: Path) -> dict[str, Any]:
    """Keys may have hyphens or underscores, in either case. A null leaves the default."""
    try:
        data = path.read_bytes()
        document, content = yaml.compose(data, yaml.SafeLoader), yaml.safe_load(data)
    except OSError as error:
        raise Refused(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " It has a no-break space, which YAML does not take for a space." if b"\xc2\xa0" in data else ""
        raise Refused(f"The config file {path} is not valid YAML{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise Refused(f"The config file {path} is not YAML in UTF-8: {' '.join(str(error).split())}.") from None
    if document is None or content is None:
        return {}
    if not isinstance(content, dict):
        raise Refused(f"The config file {path} must hold one `name: value` on each line.")
    names = [_field_name(key.value) for key, _ in document.value]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise Refused(f"The config file {path} sets {twice} twice: keep one.")
    values = {_field_name(key): value for key, value in content.items()}
    for name, (_, node) in zip(names, document.value, strict=True):
        if isinstance(node, yaml.ScalarNode) and values.get(name) is not None:
            values[name] = _as_meant(name, values[name], node.value)
        elif isinstance(node, yaml.SequenceNode) and name in REPEATABLE:
            values[name] = [
                item.value if isinstance(item, yaml.ScalarNode) and value is not None else value
                for item, value in zip(node.value, values[name], strict=True)
            ]
    settings = {name: value for name, value in values.items() if value is not None}
    version = settings.pop("version", CONFIG_VERSION)
    if str(version).strip().removesuffix(".0") != str(CONFIG_VERSION):
        raise Refused(f"The config file {path} has version {version!r}, but this Paddock reads {CONFIG_VERSION}.")
    return settings


def _as_meant(name: str, value: object, written: str) -> object:
    """The setting decides a value's type, not YAML's guess nor the quotes that templating tools put on everything."""
    if _takes_text(name) or re.match(r"0\d|\d+:", written):  # YAML reads 010 as 8, 1:30 as 90, and `no` as false.
        return written
    if written.strip().lower() in ("", "~", "null"):
        return None
    if written.startswith("["):
        with suppress(yaml.YAMLError):
            return yaml.load(written, yaml.BaseLoader)
    return value


def _takes_text(name: str) -> bool:
    field = Config.model_fields.get(name)
    return name in REPEATABLE or (field is not None and field.annotation in (str, str | None))


def _field_name(key: object) -> str:
    return str(key).lower().removeprefix("--").replace("-", "_")
