"""From a schema's regular expression, as JavaScript or Python writes it, to one that llguidance reads."""

import re

_SURROGATE_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = rf"{_SURROGATE_PAIR}|\\[pPux]\{{[\w =]*\}}|\\k<\w*>|\\[1-9]\d*|\\."
_CLASS = r"\[\^?\]?(?:\\.|\[:\^?[a-z]+:\]|[^\]\\])*\]?"
_ANY_IN_JAVASCRIPT = r"\[\^\](?![^\[]*\])"  # Elsewhere these three characters open a class that excludes `]`.
_TOKEN = re.compile(rf"{_ESCAPE}|{_ANY_IN_JAVASCRIPT}|{_CLASS}|\(\?<?[=!]|\(\?P=\w*\)|\{{(?:\d+,?\d*|,\d+)\}}|.", re.S)
_CLASS_TOKEN = re.compile(rf"\\[dDsSwW]-|{_ESCAPE}|\[:\^?[a-z]+:\]|.", re.S)
_BACKREFERENCE = re.compile(r"\\[1-9]|\\k<|\(\?P=")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_NOTHING, ANY_CHARACTER = "(?:)", r"[\s\S]"

_EVERYWHERE = {r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_OUTSIDE_A_CLASS = _EVERYWHERE | {"[^]": ANY_CHARACTER, "{": r"\{", r"\A": "^", r"\Z": "$", r"\z": "$"}
# llguidance's dialect has classes within classes, and operators on them.
_INSIDE_A_CLASS = _EVERYWHERE | {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08"}
_INSIDE_A_CLASS |= {rf"\{kind}-": rf"\{kind}\-" for kind in "dDsSwW"}


def translate(pattern: str, *, strict: bool) -> str:
    """Unless `strict`, what no finite automaton checks is left out, so the result may match more than `pattern`."""
    tokens: list[str] = _TOKEN.findall(pattern)
    return "".join(map(_respelled, tokens if strict else _enforceable(tokens)))


def _enforceable(tokens: list[str]) -> list[str]:
    kept, depth = [], 0  # `depth` counts the open groups within a look-around, itself included.
    for token in tokens:
        if depth:
            if token == "(" or token in _LOOK_AROUND:
                depth += 1
            elif token == ")":
                depth -= 1
        elif token in (*_LOOK_AROUND, r"\b", r"\B"):
            kept.append(_NOTHING)
            depth = 1 if token in _LOOK_AROUND else 0
        else:
            kept.append(f"(?:{ANY_CHARACTER}*)" if _BACKREFERENCE.match(token) else token)
    return tokens if depth else kept  # A group that never closes is for llguidance to refuse.


def _respelled(token: str) -> str:
    if token in _OUTSIDE_A_CLASS:
        return _OUTSIDE_A_CLASS[token]
    if token.startswith("["):
        return "[" + "".join(_INSIDE_A_CLASS.get(each) or _joined(each) for each in _CLASS_TOKEN.findall(token[1:]))
    return "{0" + token[1:] if token.startswith("{,") else _joined(token)


def _joined(token: str) -> str:
    """A character that JavaScript escapes as two halves."""
    if not re.fullmatch(_SURROGATE_PAIR, token):
        return token
    return bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
