"""The rows of the report."""

from dataclasses import dataclass
from typing import Literal

from launcher.cli.layout import plain_table
from launcher.log.console import printable


@dataclass(frozen=True)
class Finding:
    name: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    advice: str = ""


def format_findings(findings: list[Finding]) -> str:
    rows = [
        [each.name, each.result.upper() if each.result == "failed" else each.result, each.detail] for each in findings
    ]
    advice = {each.advice: each.name for each in reversed(findings) if each.advice}  # each text once, for its first row
    lines = [f"{name}: {text}" for text, name in reversed(advice.items())]
    failed = sum(1 for each in findings if each.result == "failed")
    lines.append(f"{failed} check(s) failed." if failed else "No check failed.")
    return plain_table(["CHECK", "RESULT", "DETAIL"], rows) + "\n\n" + printable("\n".join(lines))
