"""Each card's memory and load, for the monitor and the plan."""

import threading

from ipc.codec import message
from launcher.devices.discovery import VENDORS
from launcher.devices.found import VISIBLE_DEVICES
from launcher.devices.inventory import Inventory

_ONE_AT_A_TIME = threading.Lock()  # One helper process answers for all XPUs.


@message
class Card:
    """A figure is None where the card does not give it."""

    device: str
    name: str
    used_bytes: int | None  # by every process, not only this cluster's
    total_bytes: int | None
    load_percent: int | None


def read_cards(inventory: Inventory) -> list[Card]:
    """It may block for seconds, so call it from a thread. CPU devices are no cards."""
    if inventory.kind not in VENDORS or not inventory.devices:
        return []
    visible = inventory.environment[VISIBLE_DEVICES[inventory.kind]].split(",")
    identities = [visible[int(device.partition(":")[2])] for device in inventory.devices]
    with _ONE_AT_A_TIME:
        readings = VENDORS[inventory.kind].read_cards(identities)
    return [Card(device, *reading) for device, reading in zip(inventory.devices, readings, strict=True)]


def card_sizes(inventory: Inventory) -> dict[str, int]:
    """In bytes, by device, for those that give it."""
    return {card.device: card.total_bytes for card in read_cards(inventory) if card.total_bytes}
