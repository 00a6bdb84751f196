"""Where prompts were found. A request counts once, when it is first placed: so no hand-off or resumption is a hit."""

from ipc.messages import TIERS
from launcher.control.state import State
from launcher.protocol.events import tier_label


def count_hits(state: State, role: str, prompt_tokens: int, cached_tokens: int, found: dict[str, int]) -> None:
    """`found` has the tiers that were searched. Each is asked for what the nearer ones lacked."""
    if (borrowed := cached_tokens - sum(found.values())) > 0:
        found = found | {"peer": found.get("peer", 0) + borrowed}
    for tier in (each for each in TIERS if each in found):
        hits = min(found[tier], cached_tokens)  # What was found may have been lost on its way.
        counts = state.tally("tier", tier_label(role, tier))
        counts["asked_tokens"] += prompt_tokens
        counts["hit_tokens"] += hits
        prompt_tokens, cached_tokens = prompt_tokens - hits, cached_tokens - hits
