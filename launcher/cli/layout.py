"""Styled lines for a terminal. They are plain strings: a layout library would cost `top` 2% of a core."""

import re
import textwrap
from collections.abc import Container, Iterable
from typing import Any

from launcher.log.console import printable

_CODES = {
    "bold": "1",
    "dim": "2",
    "red": "1;31",
    "green": "32",
    "yellow": "33",
    "cyan": "36",
    "magenta": "35",
    "alarm": "1;37;41",
}
_STYLE = re.compile(r"(\x1b\[[\d;]*m)")
_WORD_COLUMNS = ("PROCESS", "REPLICA", "TENANT", "TIER", "CARD", "MODEL", "STATE", "DEVICE")
LABEL_WIDTH = 10

Row = dict[str, Any] | str  # cells by header, or a line that stands between rows


class Styled(str):
    """Text that is safe to print. Whatever a child, a host or a client wrote gets there through `styled` alone."""


def styled(text: object, style: str = "") -> Styled:
    safe = printable(str(text)).replace("\n", " ")
    return Styled(f"\x1b[{_CODES[style]}m{safe}\x1b[m" if style else safe)


def unstyled(text: str) -> str:
    return _STYLE.sub("", text)


def cut(line: str, width: int) -> str:
    if len(unstyled(line)) <= width:
        return line
    parts = _STYLE.split(line)  # Texts and styles take turns.
    for index in range(0, len(parts), 2):
        parts[index] = parts[index][:width]
        width -= len(parts[index])
    return "".join(parts)


def table(rows: Iterable[Row], word_columns: Container[str] = _WORD_COLUMNS) -> list[str]:
    """Words go to the left of their columns, and figures to the right."""
    rows = list(rows)
    headers = next((list(row) for row in rows if isinstance(row, dict)), [])
    rows = [{header: styled(header, "dim") for header in headers}, *rows] if headers else []
    records = [row for row in rows if isinstance(row, dict)]
    columns = [_column([row[header] for row in records], header in word_columns) for header in headers]
    lines = map("  ".join, zip(*columns, strict=True))
    return [next(lines) if isinstance(row, dict) else row for row in rows]


def plain_table(headers: list[str], rows: list[list[Any]]) -> str:
    """For a report: it has no styles, all goes to the left, and an empty cell is a dash."""
    cells = (["-" if value in (None, "") else value for value in row] for row in rows)
    lines = table((dict(zip(headers, row, strict=True)) for row in cells), headers)
    return "\n".join(unstyled(line).rstrip() for line in lines)


def _column(values: list[Any], is_words: bool) -> list[str]:
    cells = [value if isinstance(value, Styled) else styled(value) for value in values]
    lengths = [len(unstyled(cell)) for cell in cells]
    width, pad = max(lengths), str.ljust if is_words else str.rjust
    return [pad(cell, width + len(cell) - length) for cell, length in zip(cells, lengths, strict=True)]


def labelled(label: str, text: str, width: int, most_lines: int, style: str = "") -> list[str]:
    """The text is wrapped beside its label, and cut if it needs more lines."""
    safe, room = styled(text), max(width - LABEL_WIDTH, LABEL_WIDTH)
    lines: list[str] = [safe]
    if len(safe) > room:
        lines = textwrap.wrap(safe, room, max_lines=most_lines, placeholder=" ...", break_on_hyphens=False)
    return [
        styled(("" if number else label).ljust(LABEL_WIDTH), "dim") + styled(line, style)
        for number, line in enumerate(lines)
    ]


def spaced(parts: Iterable[list[str]]) -> list[str]:
    return [line for part in parts if part for line in ("", *part)][1:]
