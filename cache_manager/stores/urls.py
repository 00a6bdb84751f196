"""A store's URL: reading its options, and keeping its passwords out of sight."""

import math
import re
from urllib.parse import parse_qsl, unquote, unquote_plus

_MASK = "***"
# These are looser than a URL parser, because a malformed URL must not leak either.
_PASSWORDS = [
    re.compile(r"^(?:[\w+.-]+://|(?![\w+.-]+://))[^:/]*:(.+)@", re.DOTALL),  # user:PASSWORD@
    re.compile(r"^[\w+.-]+://([^:/]+)@"),  # PASSWORD@, as redis-cli reads it
    re.compile(r"[?&;][\w-]*(?:pass|pwd|secret|token)[\w-]*=([^&]+)", re.IGNORECASE),
]


def redact(url: str) -> str:
    """The URL as it may be shown."""
    shown, end = "", 0
    for start, stop in sorted(match.span(1) for match in _find_passwords(url)):
        if start > end:
            shown += url[end:start] + _MASK
        end = max(end, stop)
    return shown + url[end:]


def describe(error: BaseException, url: str) -> str:
    """One line for an error from others' code, which may quote the URL or its password."""
    text = str(error)
    spellings = {decode(match[1]) for match in _find_passwords(url) for decode in (str, unquote, unquote_plus)}
    for password in sorted(spellings, key=len, reverse=True):
        text = text.replace(password, _MASK)
    return " ".join(f"{type(error).__name__}: {text}".split())


def parse_options(query: str, defaults: dict[str, str]) -> dict[str, str]:
    given = dict(parse_qsl(query, keep_blank_values=True))
    if given.keys() - defaults.keys():
        raise ValueError(f"it takes no option but {', '.join(defaults)}")
    return defaults | given


def gib_option(options: dict[str, str], name: str) -> int:
    """In bytes."""
    try:
        gib = float(options[name])
    except ValueError:
        gib = math.nan
    if not 0 <= gib < 2**32:
        raise ValueError(f"{name} must be a number of GiB")
    return int(gib * 2**30)


def _find_passwords(url: str) -> list[re.Match[str]]:
    return [match for pattern in _PASSWORDS for match in pattern.finditer(url)]
