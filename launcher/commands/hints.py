"""What to say of flags that a command does not have. Most come from other servers: see docs/migrating.md."""

import difflib

_INSTEAD = {
    "--model": "give MODEL with no flag",
    "-tp": "use --tensor-parallel-size",
    "--tp": "use --tensor-parallel-size",
    "-dp": "use --data-parallel-size",
    "--dp": "use --data-parallel-size",
    "--enforce-eager": "use --no-use-cudagraph",
    "--splitwise-role": "use --prefill and --decode",
    "--kv-transfer-config": "use --prefill and --decode",
    "--kv-offloading-size": "use --swap-space",
    "--distributed-executor-backend": "for Ray, use --ray-address",
    "--enable-log-requests": "use --log-prompts",
    "--dtype": "drop it, as weights are kept in bfloat16",
    "--trust-remote-code": "drop it, as no code of a model's is run",
    "--reasoning-parser": "drop it, as that is always on",
    "--enable-auto-tool-choice": "drop it, as that is always on",
    "--engine-worker-queue-port": "drop it, as one host's processes use no port",
    "--cache-queue-port": "drop it, as one host's processes use no port",
}


def describe_unknown(words: list[str], known: list[str]) -> str:
    """All the unknown flags at once, each with the way out if there is one."""
    instead = {"--port": "use --url", "--host": "use --url"} if "--url" in known else _INSTEAD
    flags = [word.partition("=")[0] for word in words if word.startswith("-") and word.lstrip("-")[:1].isalpha()]
    described = []
    for flag in dict.fromkeys(flag for flag in flags if flag not in known):
        close = difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
        advice = instead.get(flag) or (f"did you mean {close[0]}?" if close else None)
        described.append(f"{flag} ({advice})" if advice else flag)
    return f"No such option: {', '.join(described)}"
