"""Takes in a cache manager's `Usage`: counts what has grown, and logs what has changed."""

import logging

from ipc.messages import TierUsage, Usage
from launcher.control.effects import Effects
from launcher.control.state import State
from launcher.control.units import Manager
from launcher.protocol.events import tier_label


def note_usage(state: State, effects: Effects, manager: Manager, usage: Usage) -> None:
    before, manager.usage = manager.usage, usage
    if usage.stuck_copies and not before.stuck_copies:
        manager.stuck_since = state.now
    if manager.is_surveyed:  # Otherwise an earlier controller has counted it, and told of it.
        _count(state, manager.role, before, usage)
        _tell(effects, manager.name, before, usage)


def _count(state: State, role: str, before: Usage, usage: Usage) -> None:
    state.tally("manager", role)["dropped_frames"] += usage.dropped_frames - before.dropped_frames
    earlier = {each.tier: each for each in before.tiers}
    for tier in usage.tiers:
        then = earlier.get(tier.tier) or TierUsage(tier.tier, 0, 0)
        counts = state.tally("tier", tier_label(role, tier.tier))
        counts["read_bytes"] += tier.read_bytes - then.read_bytes
        counts["written_bytes"] += tier.written_bytes - then.written_bytes


def _tell(effects: Effects, name: str, before: Usage, usage: Usage) -> None:
    if (state := usage.store_state) not in (None, before.store_state):
        level = logging.INFO if state == "up" else logging.WARNING
        effects.note(f"store_{state}", name, f"the store of {name} is {state}", level)
    if usage.stuck_copies and not before.stuck_copies:
        text = f"a copy of {name} is stuck, so it moves no KV; it is restarted if that lasts for --hang-timeout"
        effects.note("copy_stuck", name, text, logging.WARNING)
    elif before.stuck_copies and not usage.stuck_copies:
        effects.note("copy_resumed", name, f"the copies of {name} move again")
    for source in usage.blocked_links:
        if source not in before.blocked_links:
            text = f"{name} cannot fetch KV from {source}, and has it computed again: check the hosts' KV ports"
            effects.note("link_blocked", name, text, logging.WARNING)
    for source in before.blocked_links:
        if source not in usage.blocked_links:
            effects.note("link_cleared", name, f"the link of {name} to {source} is no longer blocked")
