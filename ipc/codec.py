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
    """Make a dataclass that can cross processes. Its sequences must be lists, its map keys strings.

    Only the type checker holds it frozen, and all share three methods. Each process defines over a hundred of these,
    and a frozen dataclass takes four times as long to define and to build.
    """
    assert cls.__name__ not in _classes, f"two messages are named {cls.__name__}"
    for name, method in (("__eq__", _equals), ("__hash__", _hash), ("__repr__", _describe)):
        setattr(cls, name, method)
    _classes[cls.__name__] = dataclass(eq=False, repr=False)(cls)
    return cls


def _equals(one: object, other: object) -> bool:
    return type(one) is type(other) and vars(one) == vars(other)


def _hash(value: object) -> int:
    return hash(tuple(vars(value).values()))


def _describe(value: object) -> str:
    return f"{type(value).__name__}({', '.join(f'{name}={each!r}' for name, each in vars(value).items())})"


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
