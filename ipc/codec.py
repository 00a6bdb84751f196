"""Typed messages in msgpack. Only classes marked with `@message` can be sent, or built from received bytes."""

from dataclasses import dataclass
from typing import Any, TypeVar

import msgpack
from typing_extensions import dataclass_transform

T = TypeVar("T")
_MESSAGE = b""  # the one key of a map that holds a message; no map from JSON has it
_SURROGATES = "surrogatepass"  # A path or a line of a log may have one.
_classes: dict[str, type] = {}


@dataclass_transform(frozen_default=True)
def message(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that can cross processes. Its sequences must be lists, its map keys strings."""
    assert cls.__name__ not in _classes, f"two messages are named {cls.__name__}"
    _classes[cls.__name__] = dataclass(frozen=True)(cls)
    return cls


def _pack(value: object) -> object:
    name = type(value).__name__
    if _classes.get(name) is not type(value):
        raise TypeError(f"{name} is not a message")
    return {_MESSAGE: [name, *vars(value).values()]}


def _unpack(mapping: dict[Any, Any]) -> object:
    if _MESSAGE not in mapping:
        return mapping
    name, *fields = mapping[_MESSAGE]
    return _classes[name](*fields)


def encode(value: object) -> bytes:
    return bytes(msgpack.packb(value, default=_pack, unicode_errors=_SURROGATES))


def decode(data: bytes) -> Any:
    """Raises `ValueError`, whatever is wrong with the bytes."""
    try:
        return msgpack.unpackb(data, object_hook=_unpack, unicode_errors=_SURROGATES)
    except (TypeError, KeyError, msgpack.UnpackException) as error:
        raise ValueError(f"not a message: {error!r:.100}") from None
