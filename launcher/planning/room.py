"""Refuses a start whose weights have no room, before they are downloaded or loaded, and says what to do."""

import logging
from typing import Any

from ipc.errors import Refused
from ipc.sizes import readable
from launcher.devices.cards import card_sizes
from launcher.devices.inventory import Inventory
from launcher.planning.footprint import Footprint, Memory, host_room
from launcher.planning.plan import OWN_NODE, HostSpec, lay_out, with_counts
from launcher.settings.config import roles
from launcher.settings.rules import Resolved

log = logging.getLogger(__name__)


class NoRoom(Refused):
    pass


def check_own_host(inventory: Inventory, config: Resolved, model_config: dict[str, Any]) -> None:
    if config.nnodes == 1:  # Every replica starts here, unless this host has no devices.
        if lacks := _find_lacks(HostSpec(inventory), config, model_config):
            raise NoRoom(" ".join(lacks))
    elif lacks := _lacks_for_any_replica(HostSpec(inventory), config, model_config):  # The others may take them all.
        log.warning("this host has no room for a replica, and --device-ids none keeps them away. %s", " ".join(lacks))


def check_joining_host(host: HostSpec, config: Resolved, model_config: dict[str, Any]) -> None:
    """Only the launcher knows which replicas it will get, so it is refused only if it could hold none."""
    if lacks := _lacks_for_any_replica(host, config, model_config):
        raise NoRoom(" ".join(lacks))


def describe_lacks(footprint: Footprint) -> list[str]:
    """A sentence for the card that lacks the most, and one for the host. There is none for what fits."""
    cards = [card for card in footprint.cards.values() if footprint.fits(card) is False]
    cards.sort(key=lambda card: (card.size_bytes or 0) - footprint.needed_bytes(card))
    host = [] if footprint.fits(footprint.host) else [footprint.host]
    return [_describe_lack(footprint, memory) for memory in cards[:1] + host]


def ways_to_shrink(footprint: Footprint, memory: Memory) -> list[str]:
    """What would leave more room for the device pools."""
    config, ways = footprint.config, []
    if memory.device:
        ways.append("give each replica more ranks with --tensor-parallel-size")
        if footprint.inventory.slots(memory.device) > 1:
            ways.append("name each card only once in --device-ids")
    else:
        if len(footprint.copies) > 1:
            ways.append("make --prefill-tp and --decode-tp equal, so that the roles share one copy of the weights")
        if memory.reserved_bytes:
            ways.append("lower --num-cpu-blocks" if config.num_cpu_blocks else "lower --swap-space")
    if config.draft:
        ways.append("do without the draft model")
    if memory.size_bytes is not None and memory.reserved_bytes > memory.size_bytes:
        return ways  # No weights would be small enough.
    if not footprint.spec.quantization:
        ways.append("add --quantization wint8 or wint4")
    elif config.quantization == "wint8":
        ways.append("use --quantization wint4")
    return ways


def either(items: list[str]) -> str:
    *others, last = items
    comma = "," if " " in last else ""  # Phrases need one before "or", and single words do not.
    return f"{', '.join(others)}{comma} or {last}" if others else last


def _describe_lack(footprint: Footprint, memory: Memory) -> str:
    assert memory.size_bytes is not None
    config, ways = footprint.config, []
    size, needed, weight = map(readable, (memory.size_bytes, footprint.needed_bytes(memory), memory.weight_bytes))
    if longest := footprint.longest(memory):
        ways.append(f"lower --max-model-len to {longest} or less")
    if memory.weight_bytes + memory.reserved_bytes < memory.size_bytes:  # Only the device pools lack room.
        if config.num_gpu_blocks_override:
            ways.append("lower --num-gpu-blocks-override")
        elif config.gpu_memory_utilization != 1:
            ways.append("raise --gpu-memory-utilization")
    ways += ways_to_shrink(footprint, memory)
    ways.append("use larger cards" if memory.device else "use a host with more free memory")
    weights = "the weights" if memory.device or not footprint.cards else "the copy of the weights that restarts use"
    needs = f"needs {needed} for {weights}" if needed == weight else f"needs {needed}, with {weight} for {weights}"
    if memory.device:
        return f"The card {memory.device} has {size}, but {needs}: {either(ways)}."
    return f"Only {size} of memory is free, but this host {needs}: {either(ways)}."


def _find_lacks(host: HostSpec, config: Resolved, model_config: dict[str, Any]) -> list[str]:
    if not (replicas := lay_out(config, {OWN_NODE: host}, only_on=[OWN_NODE])):
        return []
    sizes = card_sizes(host.inventory)
    return describe_lacks(Footprint(config, model_config, replicas, host.inventory, sizes, host_room(config)))


def _lacks_for_any_replica(host: HostSpec, config: Resolved, model_config: dict[str, Any]) -> list[str]:
    """Empty if the host has room for one replica of some role that it takes."""
    lacks: list[str] = []
    for role, (_, ranks) in roles(config).items():
        if host.role in (None, role) and ranks <= len(host.inventory.devices):
            only_one = with_counts(config, dict.fromkeys(roles(config), 0) | {role: 1})
            if not (lacks := _find_lacks(host, only_one, model_config)):
                break
    return lacks
