"""The architecture page names files and functions, which must follow the source when that changes."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text()


def definitions(path):
    """The file's classes and functions, and its methods as `Class.method`."""
    kinds = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    outer = [node for node in ast.parse((ROOT / path).read_text()).body if isinstance(node, kinds)]
    methods = {f"{node.name}.{each.name}" for node in outer for each in node.body if isinstance(each, kinds)}
    return methods | {node.name for node in outer}


def test_every_source_path_exists():
    paths = re.findall(r"`(\w[\w/]*(?:/|\.py))`", PAGE)
    assert "launcher/control/state.py" in paths and "cache_manager/" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_reading_order_names_what_its_files_define():
    rows = re.findall(r"^\| \d+ \| `(.+?)` \| (.+?) \|", PAGE, re.MULTILINE)
    named = [(path, name) for path, names in rows for name in re.findall(r"`(.+?)`", names)]
    assert ("launcher/control/controller.py", "Controller.handle") in named
    assert [(path, name) for path, name in named if name not in definitions(path)] == []
