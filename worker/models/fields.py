"""Values from a checkpoint's JSON files. A wrong one is refused by name."""

import json
import math
from pathlib import Path
from typing import Any

from ipc.errors import Refused

Config = dict[str, Any]

CONFIG = "config.json"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Refused(f"Cannot read {path}: it is not UTF-8 text.") from None


def read_settings(path: Path) -> Config:
    """The object in a JSON file that a model may lack."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(read_text(path))
    except ValueError as error:
        raise Refused(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise Refused(f"{path} must hold a JSON object.")
    return settings


def without_nulls(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def section(config: Config, key: str, source: str = CONFIG) -> Config:
    """An object within the config, or an empty one if it is absent."""
    value = without_nulls(config).get(key, {})
    if not isinstance(value, dict):
        raise Refused(f"{source}'s {key} must be an object, not {value!r:.80}.")
    return without_nulls(value)


def count(config: Config, key: str, source: str = CONFIG, least: int = 1) -> int:
    value = config.get(key)
    if type(value) is not int or value < least:
        kind = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise Refused(f"{source}'s {key} must be {kind}, not {value!r:.80}.")
    return value


def positive(config: Config, key: str, source: str = CONFIG) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise Refused(f"{source}'s {key} must be a positive number, not {value!r:.80}.")
    return float(value)


def is_on(config: Config, switch: str | bool) -> bool:
    """`switch` is a key of the config, or the fixed answer."""
    return switch if isinstance(switch, bool) else bool(config.get(switch))


def require(config: Config, key: str, implemented: object, source: str = CONFIG) -> None:
    """Refuse any value but the one that is implemented, which is also the default."""
    if config.get(key, implemented) != implemented:
        raise Refused(f"{source} sets {key} to {config[key]!r:.80}, which is not implemented.")
