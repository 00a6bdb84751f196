"""What to say of flags that a command does not take so. Other servers' settings get more: see cli/migration."""

import difflib
import os
import re

_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


def describe_unknown(words: list[str], known: list[str]) -> str:
    """All the unknown flags at once, each with the way out if there is one."""
    instead = {"--port": "use --url", "--host": "use --url"} if "--url" in known else {}
    flags = [word.partition("=")[0] for word in words if word.startswith("-") and word.lstrip("-")[:1].isalpha()]
    described = []
    for flag in dict.fromkeys(flag for flag in flags if flag not in known):
        close = difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
        advice = instead.get(flag) or (f"did you mean {close[0]}?" if close else None)
        described.append(f"{flag} ({advice})" if advice else flag)
    return f"No such option: {', '.join(described)}"


def describe_second_value(words: list[str], repeatable: list[str], *, has_surplus: bool) -> str | None:
    """vLLM takes several values after one flag. Here a second would pass for MODEL, and be shown and sent to the hub.

    It may be a key, so it is never quoted. `has_surplus` says that there are more bare words than MODEL.
    """
    followers = []  # each flag whose value has a bare word after it, and that word
    for index, word in enumerate(words):
        flag, equals, _ = word.partition("=")
        after = index + (1 if equals else 2)
        if flag in repeatable and after < len(words) and not words[after].startswith("-"):
            followers.append((flag, words[after]))
    if not has_surplus and not any(word.partition("=")[0] == "--config" for word in words):
        return None  # Nothing else can name the model.
    suspects = [flag for flag, follower in followers if not looks_like_model(follower)]
    if not suspects and has_surplus:
        suspects = [flag for flag, _ in followers]
    if not suspects:
        return None
    flag = suspects[0]
    return (
        f"{flag} takes one value, and another word follows it. For several, repeat the flag: {flag} A {flag} B. "
        "If that word is MODEL, put it before the flags."
    )


def looks_like_model(word: str) -> bool:
    return os.path.isdir(os.path.expanduser(word)) or bool(_HUB_NAME.fullmatch(word))
