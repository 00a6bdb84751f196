"""Judges each setting, and writes the command that Paddock takes instead."""

import difflib
import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from ipc.errors import Refused
from launcher.cli.layout import plain_table
from launcher.cli.migration.given import Given, read_file, read_words
from launcher.cli.migration.peers import NOTES, RULES, Advice, Verdict, advise_on_value
from launcher.settings.config import REPEATABLE, SECRETS, Config, flag, is_switch, make_config

_HOST_NOTE = "Paddock listens on 127.0.0.1 alone. For clients on other hosts, add --host 0.0.0.0."
_OFF = ("false", "no", "off")


def migration_report(command: str, words: list[str], own_flags: dict[str, bool]) -> str | None:
    """None if Paddock takes these settings, or if the usual error says all: there is one slip, and nothing else."""
    given, own_words = read_words(words, own_flags)
    if "--config" in own_words[:-1]:
        at = own_words.index("--config")
        if (path := Path(own_words[at + 1])).is_file():  # A pipe can be read only once.
            given = read_file(path) + given
            del own_words[at : at + 2]
    winners = {each.name: each for each in given if each.name}  # The flags come last, and so win over the file.
    judged = [(each, _judge(each, winners.get(each.name, each))) for each in given]
    changed = [each for each, advice in judged if each.name and advice.verdict != "the same"]
    if len(changed) < 2 and not any(map(_is_foreign, changed)):
        return None
    settings = {name: value for _, advice in judged for name, value in advice.settings.items()}
    rows = [
        [each.written, verdict, _describe(advice)]
        for verdict in get_args(Verdict)
        for each, advice in judged
        if advice.verdict == verdict
    ]
    lacks = any(advice.verdict == "not supported" for _, advice in judged)
    notes = [_HOST_NOTE] if command == "serve" and "host" not in settings else []
    if settings or command == "serve":  # A batch for a running cluster has no MODEL.
        settings = {"model": "MODEL"} | settings
    return "\n\n".join(
        [
            f"Nothing was started, since {len(changed)} setting(s) must change.",
            plain_table(["SETTING", "IN PADDOCK", "NOTE"], rows),
            *notes,
            "Without what is not supported, the command is:" if lacks else "The command is:",
            "  " + shlex.join(["paddock", command, *_as_words(settings), *own_words]),
        ]
    )


def _is_foreign(given: Given) -> bool:
    """Whether another server takes it so. A misspelling and a value that is out of range are mere slips."""
    if given.name not in Config.model_fields:
        return given.name in RULES
    advice = advise_on_value(given.name, given.value)
    return _is_spelled_otherwise(given) or bool(advice and advice.verdict != "not supported")


def _is_spelled_otherwise(given: Given) -> bool:
    spellings = ["MODEL"] if given.name == "model" else [flag(given.name), flag(f"no_{given.name}")]
    return given.is_flag and (given.written not in spellings or isinstance(given.value, dict))


def _judge(given: Given, winner: Given) -> Advice:
    if not given.name:
        return Advice("not supported", "it belongs to no flag, and there is one MODEL")
    advice = _judge_alone(given)
    if winner is given:
        return advice
    return Advice("the same" if advice.verdict == "the same" else "safe to drop", f"{winner.written} overrides it")


def _judge_alone(given: Given) -> Advice:
    name, value = given.name, given.value
    if name in Config.model_fields:
        advice = advise_on_value(name, value) or _keep(given)
    elif name not in RULES:
        close = difflib.get_close_matches(name, Config.model_fields, n=1, cutoff=0.8)
        advice = Advice("not supported", f"did you mean {flag(close[0])}?" if close else "Paddock does not know it")
    else:
        advice = rule if isinstance(rule := RULES[name], Advice) else rule(value)
        if advice.verdict != "safe to drop" and str(value).lower() in _OFF:
            advice = Advice("safe to drop", "it is off")
    try:
        make_config(
            {"model": "any"} | {key: each for key, each in advice.settings.items() if key in Config.model_fields}
        )
    except Refused as error:
        return Advice("not supported", str(error))
    return advice


def _keep(given: Given) -> Advice:
    if given.is_flag and given.value is True and not is_switch(given.name):
        return Advice("not supported", "it needs a value")
    same = Advice("the same", NOTES.get(given.name, ""), {given.name: given.value})
    has_several = given.is_flag and isinstance(given.value, list) and given.name not in REPEATABLE
    return replace(same, verdict="renamed") if has_several or _is_spelled_otherwise(given) else same


def _describe(advice: Advice) -> str:
    if advice.verdict != "renamed":
        return advice.note
    instead = "MODEL with no flag" if "model" in advice.settings else shlex.join(_as_words(advice.settings))
    return "; ".join(filter(None, [f"use {instead}", advice.note]))


def _as_words(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        values = value if isinstance(value, list) else [value]
        texts = [json.dumps(each, default=str) if isinstance(each, dict) else str(each) for each in values]
        if name == "model":
            words += texts[:1]
        elif is_switch(name):
            is_on = getattr(make_config({"model": "any", name: value}), name)
            words.append(flag(name if is_on else f"no_{name}"))
        else:
            for text in texts if name in REPEATABLE else [",".join(texts) or "none"]:
                words += [flag(name), "SECRET" if name in SECRETS else text]
    return words
