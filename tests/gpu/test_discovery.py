"""Discovery on real cards: NVML's view against CUDA's own."""

import json
import os
import subprocess
import sys

import pytest

from ipc.errors import Refused
from launcher.devices.cards import read_cards
from launcher.devices.inventory import take_inventory
from tests.cluster.harness import ROOT

CUDA_UUIDS = """
from cuda.bindings import driver
from cache_manager.pools.driver import call
call(driver.cuInit, 0)
get_uuid = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)  # CUDA 12 needs it for a MIG device's own.
cards = [call(driver.cuDeviceGet, index) for index in range(call(driver.cuDeviceGetCount))]
print(json.dumps([bytes(call(get_uuid, card).bytes).hex() for card in cards]))
"""
CUDA_IS_UNTOUCHED = """
from launcher.devices.cards import read_cards
from launcher.devices.inventory import take_inventory
read_cards(take_inventory("gpu", None, 1))
from cuda.bindings import driver
print(json.dumps(driver.cuDeviceGetCount()[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED))
"""


def in_new_process(code, environment):
    command = [sys.executable, "-c", "import json" + code]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, timeout=60))


@pytest.mark.parametrize("spelling", ["whole", "reversed", "abbreviated"])
def test_a_child_sees_the_cards_that_the_launcher_means(inventory, monkeypatch, spelling):
    uuids = inventory.environment["CUDA_VISIBLE_DEVICES"].split(",")
    uuids = uuids if spelling == "whole" else uuids[::-1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(u[:12] if spelling == "abbreviated" else u for u in uuids))
    environment = take_inventory("gpu", None, 1).environment
    assert in_new_process(CUDA_UUIDS, environment) == [uuid[4:].replace("-", "") for uuid in uuids]


def test_an_empty_list_hides_every_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Refused, match="hides every card"):
        take_inventory("gpu", None, 1)


def test_each_card_has_a_name_and_memory(inventory):
    cards = read_cards(inventory)
    assert [card.device for card in cards] == inventory.devices
    assert all(card.name and 0 <= card.used_bytes < card.total_bytes for card in cards)


def test_discovery_does_not_even_initialise_cuda():
    assert in_new_process(CUDA_IS_UNTOUCHED, {}) is True
