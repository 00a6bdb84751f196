"""Values from a checkpoint's JSON files. A wrong one is refused by name."""

import math
from typing import Any

from ipc.errors import Refused

Config = dict[str, Any]

CONFIG = "config.json"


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
        raise Refused(f"{source}'s {key} must be a positive integer, not {value!r:.80}.")
    return value


def positive(config: Config, key: str, source: str = CONFIG) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise Refused(f"{source}'s {key} must be a positive number, not {value!r:.80}.")
    return float(value)


def require(config: Config, key: str, implemented: object, source: str = CONFIG) -> None:
    """Refuse any value but the one that is implemented, which is also the default."""
    if config.get(key, implemented) != implemented:
        raise Refused(f"{source} sets {key} to {config[key]!r:.80}, which is not implemented.")
