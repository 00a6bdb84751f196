"""Takes in a cache manager's report, and tells of what has changed in it."""

import logging

from ipc.messages import Usage
from launcher.control.supervision.units import Manager
from launcher.protocol.events import note


def note_usage(manager: Manager, usage: Usage, now: float) -> None:
    name, before, manager.usage = manager.name, manager.usage, usage
    if (state := usage.store_state) not in (None, before.store_state):
        level = logging.INFO if state == "up" else logging.WARNING
        note(f"store_{state}", name, f"the store of {name} is {state}", level)
    if usage.stuck_copies and not before.stuck_copies:
        manager.stuck_since = now
        text = f"a copy of {name} is stuck, so it moves no KV; it is restarted if that lasts for --hang-timeout"
        note("copy_stuck", name, text, logging.WARNING)
    elif before.stuck_copies and not usage.stuck_copies:
        note("copy_resumed", name, f"the copies of {name} move again")
    for source in usage.blocked_links:
        if source not in before.blocked_links:
            text = f"{name} cannot fetch KV from {source}, and has it computed again: check the hosts' KV ports"
            note("link_blocked", name, text, logging.WARNING)
    for source in before.blocked_links:
        if source not in usage.blocked_links:
            note("link_cleared", name, f"the link of {name} to {source} is no longer blocked")
