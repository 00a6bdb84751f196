"""Checks the types in what another host has sent."""

from dataclasses import is_dataclass
from functools import cache
from types import GenericAlias
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from ipc.codec import decode
from ipc.leases import Report

_STEP_TYPES = [list, float, list, int, int, bool]  # of a `Report`'s fields


def decode_checked(data: bytes) -> Any:
    """Raises `ValueError`, whatever is wrong with the message."""
    message = decode(data)
    if not is_dataclass(message):
        raise ValueError("not a message")
    if not (isinstance(message, Report) and _is_plain(message)):
        _checker(GenericAlias(list, type(message))).validate_python([message])
    if isinstance(message, Report) and len(message.plain) % 3:
        raise ValueError("a report's numbers come in threes")
    return message


def _is_plain(report: Report) -> bool:
    """Most messages are such reports, and pydantic would take longer over one than the controller does."""
    is_typed = list(map(type, vars(report).values())) == _STEP_TYPES
    return is_typed and not report.progress and set(map(type, report.plain)) <= {int}


@cache
def _checker(list_of_kind: Any) -> TypeAdapter[Any]:
    """Pydantic takes settings for a list of dataclasses, but not for one alone."""
    return TypeAdapter(list_of_kind, config=ConfigDict(strict=True, revalidate_instances="always"))
