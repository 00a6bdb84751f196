"""What this host offers to a cluster."""

import logging
import os
from collections import Counter
from dataclasses import field

from ipc.codec import message
from ipc.errors import Refused
from launcher.devices.discovery import VENDORS, refusal
from launcher.devices.found import VISIBLE_DEVICES, Absent
from launcher.devices.machine import allowed_cores, usable_cores

log = logging.getLogger(__name__)


@message
class Inventory:
    kind: str  # cpu, gpu or xpu
    devices: list[str]  # such as "gpu:0", by their index among those that the children see; each once
    cores: list[int]  # that workers may run on
    near_cores: dict[str, list[int]]  # by device. One that is not here is equally near all cores.
    environment: dict[str, str]  # for every child
    shared: dict[str, int] = field(default_factory=dict)  # the number of slots, for each device that has several
    quota: int | None = None  # the cores' worth of time that it may use, if that is less than `cores` have

    @property
    def threads(self) -> int:
        """How many can be busy at once."""
        return self.quota or len(self.cores)

    def slots(self, device: str) -> int:
        """How many workers the device takes: one for each time that --device-ids names it."""
        return self.shared.get(device, 1)

    @property
    def most_workers(self) -> int:
        return sum(map(self.slots, self.devices))


def take_inventory(kind: str, device_ids: list[int] | None, workers: int) -> Inventory:
    """Every child sees the same cards in the same order, named so that no runtime can read the list differently."""
    if kind not in VENDORS or device_ids == []:
        return assume_inventory(kind, device_ids, workers)
    try:
        cards = VENDORS[kind].find_cards()
    except Absent as absent:
        raise refusal(kind, absent) from None
    variable, cores = VISIBLE_DEVICES[kind], allowed_cores()
    listed = os.environ.get(variable, "")
    if len(cards) < len(listed.strip(", ").split(",")):
        log.warning("%s=%s gives only %d card(s): an entry names no further usable card", variable, listed, len(cards))
    if device_ids and max(device_ids) >= len(cards):
        raise Refused(
            f"--device-ids names {max(device_ids)}, but {len(cards)} card(s) are visible: "
            f"the ids count from 0, within {variable} if that is set."
        )
    offered = {f"{kind}:{index}": cards[index] for index in device_ids or range(len(cards))}
    near_cores = {}
    for device, card in offered.items():
        for fault in card.faults:
            log.warning("%s may not work, as %s", device, fault)
        if near := [core for core in cores if core in card.near_cores]:
            near_cores[device] = near
    environment = VENDORS[kind].ENVIRONMENT | {variable: ",".join(card.identity for card in cards)}
    return Inventory(kind, list(offered), cores, near_cores, environment, _shared(kind, device_ids), _quota())


def assume_inventory(kind: str, device_ids: list[int] | None, workers: int) -> Inventory:
    """Devices taken on trust: the cards of a plan for another machine, or CPU devices.

    A CPU device is a share of the cores. There is one for each usable core, or for each worker if those are more.
    """
    count = max(usable_cores(), workers) if kind == "cpu" else workers
    ids = range(count) if device_ids is None else device_ids
    environment = {}
    if ids and (variable := VISIBLE_DEVICES.get(kind)):
        environment[variable] = os.environ.get(variable) or ",".join(map(str, range(max(ids) + 1)))
    devices = [f"{kind}:{index}" for index in dict.fromkeys(ids)]
    return Inventory(kind, devices, allowed_cores(), {}, environment, _shared(kind, device_ids), _quota())


def _shared(kind: str, device_ids: list[int] | None) -> dict[str, int]:
    return {f"{kind}:{index}": count for index, count in Counter(device_ids).items() if count > 1}


def _quota() -> int | None:
    return usable if (usable := usable_cores()) < len(allowed_cores()) else None
