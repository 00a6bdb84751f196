"""The XPU pool's way of copying, on real Paddle tensors on the CPU. Only the choice of card is left out."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from cache_manager.pools.copies import copy_blocks
from cache_manager.pools.interface import Pool
from tests.pools.blocks import PAIRS, assert_holds, copied, filled, noise

paddle = pytest.importorskip("paddle")


def test_slices_write_through_to_tensors_and_to_arrays(monkeypatch):
    from cache_manager.pools import xpu

    monkeypatch.setattr(xpu, "_on", lambda device: nullcontext())
    monkeypatch.setattr(paddle.device, "synchronize", lambda device: None)
    whole = Pool("xpu:0", paddle.to_tensor(noise(1)))
    parts = [
        replace(whole, array=paddle.empty([3, 2, 25, heads, 32], "uint8"), first_head=heads - 1) for heads in (1, 2)
    ]
    copy_blocks([whole], filled(parts, 2), PAIRS)
    expected = copied(noise(1), noise(2))
    assert np.array_equal(np.concatenate([part.array.numpy() for part in parts], 3), expected)
    assert_holds(parts, expected)


def test_a_dropped_pool_lets_go_of_its_memory_before_the_cache_is_emptied(monkeypatch):
    from cache_manager.pools import xpu

    tensor, held = paddle.empty([8], "uint8"), []
    monkeypatch.setattr(paddle.device.xpu, "empty_cache", lambda: held.append(tensor._is_initialized()))
    xpu._Owner(tensor)
    assert held == [False]
