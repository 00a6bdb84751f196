"""What only the double of Paddle can show. test_contract.py runs this in a process that has it."""

import os
from dataclasses import replace

import pytest

from cache_manager.client import free_bytes
from cache_manager.pools import create_host_pool, create_pool, open_pool, xpu
from cache_manager.pools.copies import copy_blocks
from cache_manager.pools.interface import DeviceError
from tests.doubles import card_memory
from tests.pools.blocks import BLOCK_SIZE, BLOCKS, PAIRS, WHOLE, other_process, replica

CARDS = ["xpu:0", "xpu:1"]
TRY_OPEN = "try: open_pool(handle, WHOLE, BLOCK_SIZE)\nexcept OSError as error: print(error)\nelse: print('opened')"


def test_a_handle_is_refused_in_its_exporter_on_a_wrong_card_and_once_freed():
    (pool,) = replica(CARDS, 1, 1)
    handle = pool.handle
    with pytest.raises(OSError, match="exporter"):
        open_pool(handle, WHOLE, BLOCK_SIZE)
    with other_process(TRY_OPEN, replace(handle, device="xpu:1")) as (_, said):
        assert "cannot be opened on card 1" in said
    del pool
    with other_process(TRY_OPEN, handle) as (_, said):
        assert "cannot open the pool on xpu:0" in said


def test_free_bytes_are_those_of_the_visible_card(monkeypatch):
    monkeypatch.setenv("XPU_VISIBLE_DEVICES", "5,0")
    before = [free_bytes(card) for card in CARDS]
    pool = create_pool("xpu:0", "test", WHOLE, BLOCKS, BLOCK_SIZE)
    assert [free_bytes(card) for card in CARDS] == [before[0] - pool.handle.size, before[1]]


def test_free_bytes_follow_the_management_librarys_own_order(monkeypatch):
    monkeypatch.setenv("XPUML_DOUBLE", "10")
    monkeypatch.setattr(xpu, "management_index", [1, 0].__getitem__)
    before, taken = free_bytes("xpu:1"), card_memory.allocate(1, 1 << 30)
    assert free_bytes("xpu:1") == before - taken.bytes.size


@pytest.mark.parametrize("piece_mib", [10, 700, 5000, 1 << 20])
def test_the_largest_pool_is_found_by_trying_and_all_is_given_back(monkeypatch, piece_mib):
    monkeypatch.setenv("CARD_DOUBLE_PIECE_BYTES", str(piece_mib << 20))
    free = free_bytes("xpu:0")
    assert 0 <= min(free, piece_mib << 20) - xpu.largest_pool_bytes("xpu:0") <= 64 << 20
    assert free_bytes("xpu:0") == free


def test_the_host_pool_is_pinned():
    assert create_host_pool("xpu:1", "test", WHOLE, BLOCKS, BLOCK_SIZE).array.get_tensor().place == "pinned"


def test_whatever_paddle_raises_but_for_lack_of_room_is_a_device_error(tmp_path, monkeypatch):
    with pytest.raises(MemoryError, match="xpu:0 has no room for a pool of"):
        create_pool("xpu:0", "test", WHOLE, 10**9, BLOCK_SIZE)
    pools = replica(CARDS, 1, 1)
    (tmp_path / "fault").write_text(str(os.getpid()))
    monkeypatch.setenv("CARD_DOUBLE_FAULT", str(tmp_path / "fault"))
    with pytest.raises(DeviceError, match="kernel exception"):
        copy_blocks(pools, pools, PAIRS)
