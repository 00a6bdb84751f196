"""The part of `--dry-run` that gives the bytes on each device and on the host, and says whether they fit."""

from collections import defaultdict
from typing import Any

from ipc.sizes import readable
from launcher.devices.inventory import Inventory
from launcher.planning.footprint import Footprint, card_reserves
from launcher.planning.plan import ReplicaPlan, worker_name
from launcher.planning.room import describe_lacks, either, ways_to_shrink
from launcher.planning.sizing import GIB
from launcher.settings.rules import Resolved

Json = dict[str, Any]
USUAL_CARDS_GIB = (24, 32, 48, 64, 80, 96)
# The keys of the JSON, and their columns in the text.
DEVICE_COLUMNS = {
    "device": "DEVICE",
    "workers": "WORKERS",
    "slots": "SHARES",
    "weight_bytes": "WEIGHTS",
    "request_kv_bytes": "KV OF A REQUEST",
    "reserved_bytes": "RESERVES",
    "needed_bytes": "NEEDS",
    "size_bytes": "SIZE",
    "fits": "FITS",
}
HOST_COLUMNS = {
    "weight_bytes": "HOST'S WEIGHTS",
    "host_pool_bytes": "HOST POOLS",
    "request_kv_bytes": "KV OF A REQUEST",
    "needed_bytes": "NEEDS",
    "free_bytes": "FREE",
    "fits": "FITS",
}


def describe_memory(footprint: Footprint) -> Json:
    host, answers = footprint.host, [footprint.fits(memory) for memory in footprint.memories]
    assumes_cards = None in answers  # A card of unknown size gives no answer.
    fits: bool | None = True
    if False in answers:
        fits = False
    elif assumes_cards:
        fits = None
    usual_cards = [
        {"size_bytes": size * GIB, "max_model_len": footprint.longest_on_cards_of(size * GIB)}
        for size in (USUAL_CARDS_GIB if assumes_cards else ())
    ]
    verdict = _explain(footprint) + (_describe_cards_needed(footprint, usual_cards) if assumes_cards else [])
    return {
        "devices": [_describe_device(footprint, device) for device in footprint.workers],
        "host": {
            "weight_bytes": host.weight_bytes,
            "host_pool_bytes": host.reserved_bytes,
            "request_kv_bytes": footprint.request_bytes(host.pools),
            "needed_bytes": footprint.needed_bytes(host),
            "free_bytes": host.size_bytes,
            "fits": footprint.fits(host),
        },
        "usual_cards": usual_cards,
        "fits": fits,
        "verdict": [*verdict, *describe_lacks(footprint), _conclude(footprint, fits)],
    }


def describe_unknown_memory(
    config: Resolved, replicas: list[ReplicaPlan], inventory: Inventory, card_sizes: dict[str, int], free_bytes: int
) -> Json:
    """The same keys for a custom runner, with null for all that depends on it."""
    workers = defaultdict(list)
    for plan in replicas:
        for rank, device in enumerate(plan.devices):
            workers[device].append(worker_name(plan.name, rank))
    devices = [
        dict.fromkeys(DEVICE_COLUMNS)
        | {"device": device, "workers": names, "slots": inventory.slots(device), "size_bytes": card_sizes.get(device)}
        | {"reserved_bytes": card_reserves(config, inventory.slots(device))}
        for device, names in workers.items()
    ]
    return {
        "devices": devices,
        "host": dict.fromkeys(HOST_COLUMNS) | {"free_bytes": free_bytes},
        "usual_cards": [],
        "fits": None,
        "verdict": ["Whether the plan fits is unknown: a custom runner's bytes are known only once it has loaded."],
    }


def _describe_device(footprint: Footprint, device: str) -> Json:
    """A CPU device has no memory of its own, so it fits if the host does."""
    workers, card = footprint.workers[device], footprint.cards.get(device)
    return {
        "device": device,
        "workers": [worker.name for worker in workers],
        "slots": footprint.inventory.slots(device),
        "weight_bytes": sum(worker.weight_bytes for worker in workers),
        "request_kv_bytes": footprint.request_bytes(footprint.pools_of(workers)),
        "reserved_bytes": card.reserved_bytes if card else 0,
        "needed_bytes": footprint.needed_bytes(card) if card else None,
        "size_bytes": card.size_bytes if card else None,
        "fits": footprint.fits(card or footprint.host),
    }


def _explain(footprint: Footprint) -> list[str]:
    lines = [
        f"{device} is divided into {slots} shares by --device-ids, each with its own weights and an equal pool."
        for device in footprint.cards
        if (slots := footprint.inventory.slots(device)) > 1
    ]
    if footprint.workers and not footprint.cards:
        lines.append("CPU devices map the host's weights, so those count once, whatever the number of replicas.")
    return lines


def _describe_cards_needed(footprint: Footprint, usual_cards: list[Json]) -> list[str]:
    length, fullest = footprint.max_model_len, max(footprint.cards.values(), key=footprint.needed_bytes)
    needed = readable(footprint.needed_bytes(fullest))
    lines = [f"Requests of {length} tokens take cards of at least {needed}, and a step's working memory comes on top."]
    sizes = defaultdict(list)
    for card in usual_cards:
        sizes[card["max_model_len"]].append(str(card["size_bytes"] // GIB))
    for longest, names in sizes.items():
        if longest == length:
            outcome = "are large enough"
        elif longest:
            outcome = f"hold a --max-model-len of at most {longest}"
        else:
            outcome = f"are too small: {either(ways_to_shrink(footprint, fullest))}"
        lines.append(f"Cards of {either(names)} GiB {outcome}.")
    return lines


def _conclude(footprint: Footprint, fits: bool | None) -> str:
    cards = footprint.cards.values()
    if any(card.size_bytes is None for card in cards) and all(footprint.fits(card) is not False for card in cards):
        card, host = max(map(footprint.needed_bytes, cards)), footprint.needed_bytes(footprint.host)
        if fits is None:
            return f"The plan fits if each card has at least {readable(card)}, plus a step's working memory."
        return (
            f"The plan does not fit this host. It takes one with {readable(host)} free and cards of {readable(card)}."
        )
    if not fits:
        return "The plan does not fit."
    if footprint.shortened:
        return f"The plan fits, with --max-model-len lowered to {footprint.max_model_len}."
    return "The plan fits."
