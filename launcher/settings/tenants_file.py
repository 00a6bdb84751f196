"""The file of `--tenants`. Any text in it may be a key that slipped, so an error gives its line and never quotes it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from ipc.errors import Refused

VERSION = 1
ADMIN = "admin"  # the tenant of the admin key and of the owner's token
_MOST_BYTES = 1 << 20
_NAME = re.compile(r"\w[\w .@-]{0,63}")
_RESERVED = re.compile(rf"{ADMIN}|key-\d+")
_KEY = re.compile(r"[^\s,]+")
_TERMS: dict[str, tuple[Any, str]] = {
    "weight": (Annotated[float, Field(ge=0.001, le=1000)], "a number from 0.001 to 1000"),
    "max_concurrency": (Annotated[int, Field(ge=1, lt=2**31)], "a whole number of 1 or more"),
    "share_cache": (bool, "true or false"),
}


@dataclass(frozen=True)
class NamedTenant:
    name: str
    keys: tuple[str, ...] = ()
    weight: float = 1.0
    max_concurrency: int | None = None
    share_cache: bool = False


class _Fault(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_tenants(path: str | None) -> list[NamedTenant]:
    if path is None:
        return []
    try:
        if Path(path).exists() and not Path(path).is_file():  # A pipe could hold up the launcher.
            raise Refused(f"The tenants file {path} is not a regular file: it must be one that can be read again.")
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise Refused(f"The tenants file {path} is larger than {_MOST_BYTES} bytes: check the path.")
        if (document := yaml.compose(data, yaml.SafeLoader)) is None:
            raise Refused(f"The tenants file {path} is empty: it needs `version: {VERSION}` and `tenants`.")
        return _read_document(document)
    except OSError as error:
        raise Refused(f"Cannot read the tenants file {path}: {error.strerror}.") from None
    except _Fault as fault:
        raise Refused(f"The tenants file {path} is wrong at {fault}.") from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "indent with plain spaces, and put quotes around a key that has punctuation"
        raise Refused(f"The tenants file {path} is not valid YAML{line}: {advice}.") from None
    except (yaml.YAMLError, RecursionError):
        raise Refused(f"The tenants file {path} is not YAML in UTF-8: save it as that.") from None


def _read_document(document: yaml.Node) -> list[NamedTenant]:
    fields = _fields(document, ("version", "tenants"))
    version, listed = fields.get("version"), fields.get("tenants")
    if not version or _text(version).removesuffix(".0") != str(VERSION):
        raise _Fault(version or document, f"this Paddock reads files with `version: {VERSION}`")
    if not (isinstance(listed, yaml.MappingNode) and listed.value):
        raise _Fault(listed or document, "`tenants` must have at least one `NAME:` indented below it")
    tenants: dict[str, NamedTenant] = {}
    lines: dict[str, int] = {}  # of the keys
    for name_node, node in listed.value:
        if not _NAME.fullmatch(name := _text(name_node)):
            raise _Fault(name_node, "a name has up to 64 letters, digits, spaces and signs among _ . @ -")
        if name in tenants or _RESERVED.fullmatch(name):
            raise _Fault(name_node, f"this name is taken, by another tenant or by Paddock ({ADMIN}, key-1 and so on)")
        tenants[name] = _read_tenant(NamedTenant(name), name_node, node, lines)
    if slip := next((name_node for name_node, _ in listed.value if _text(name_node) in lines), None):
        raise _Fault(slip, "this name is also a key, and names are shown in the metrics: change one")
    return list(tenants.values())


def _read_tenant(tenant: NamedTenant, name_node: yaml.Node, node: yaml.Node, lines: dict[str, int]) -> NamedTenant:
    fields = _fields(node, ("keys", *_TERMS))
    if not (keys := tuple(_read_keys(fields.pop("keys", None), lines))):
        raise _Fault(name_node, "this tenant needs `keys`, with at least one key")
    terms = {}
    for name, value in fields.items():
        kind, rule = _TERMS[name]
        try:
            terms[name] = TypeAdapter(kind).validate_python(_text(value))
        except ValidationError:
            raise _Fault(value, f"`{name}` must be {rule}") from None
    return replace(tenant, keys=keys, **terms)


def _read_keys(node: yaml.Node | None, lines: dict[str, int]) -> Iterator[str]:
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node] if node else []:
        if _is_null(item) or not (_KEY.fullmatch(key := _text(item)) and key.isprintable()):
            raise _Fault(item, "a key is one word with no comma; list several as [ONE, TWO]")
        if key in lines:
            raise _Fault(item, f"this key is also at line {lines[key]}: keep one")
        lines[key] = item.start_mark.line + 1
        yield key


def _fields(node: yaml.Node, known: tuple[str, ...]) -> dict[str, yaml.Node]:
    """As in a config file, a name may have hyphens or capitals, and a null leaves the default."""
    wanted = f"one of {', '.join(known)} was expected, as `NAME: VALUE`"
    if not isinstance(node, yaml.MappingNode):
        raise _Fault(node, wanted)
    fields: dict[str, yaml.Node] = {}
    for name_node, value in node.value:
        if (name := _text(name_node).lower().replace("-", "_")) not in known:
            raise _Fault(name_node, wanted)
        if name in fields:
            raise _Fault(name_node, f"`{name}` is set twice: keep one")
        fields[name] = value
    return {name: value for name, value in fields.items() if not _is_null(value)}


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _text(node: yaml.Node) -> str:
    """As it was written, since YAML would read the key 007 as a number."""
    if not isinstance(node, yaml.ScalarNode):
        raise _Fault(node, "a single value was expected")
    return str(node.value).strip()
