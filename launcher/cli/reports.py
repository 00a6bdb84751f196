"""The status and other tables, as the command line prints them."""

from typing import Any

from launcher.log.console import printable


def table(header: list[str], rows: list[list[Any]]) -> str:
    cells = [header, *([printable("-" if value in (None, "") else str(value)) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
    return "\n".join(lines) if rows else ""
