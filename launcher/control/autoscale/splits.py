"""The ways to divide the cluster's devices between prefill and decode."""

import math
from collections.abc import Iterator

from launcher.control.state import State
from launcher.settings.config import roles

Split = dict[str, int]  # replicas, by role


def strain(need: dict[str, float], split: Split) -> float:
    """How near its limit the cluster would be with this split, where 1 is the limit. The busier role decides.

    Prompts hardly wait until prefill is nearly full, whereas every stream slows as decode fills. So short of the limit,
    decode is left more room: being half busy counts as 80% does for prefill.
    """
    decode = need["decode"] / split["decode"]
    return max(need["prefill"] / split["prefill"], decode, math.pow(decode, 1 / 3))


def count_devices(state: State, split: Split) -> int:
    return sum(split[role] * ranks for role, (_, ranks) in roles(state.config).items())


def all_splits(state: State, devices: int) -> Iterator[Split]:
    """The splits that leave no room for one more replica. They respect hosts that take only one role."""
    ranks, hosts = {role: ranks for role, (_, ranks) in roles(state.config).items()}, state.members.values()
    most = {
        role: sum(host.inventory.most_workers // size for host in hosts if host.role in (None, role))
        for role, size in ranks.items()
    }
    for prefill in range(1, min(most["prefill"], devices // ranks["prefill"]) + 1):
        rest = devices - prefill * ranks["prefill"]
        decode = rest // ranks["decode"]
        if 1 <= decode <= most["decode"] and rest % ranks["decode"] < ranks["prefill"]:
            yield {"prefill": prefill, "decode": decode}
