"""Copies of scattered blocks on NVIDIA cards, as a share of one plain `cuMemcpy` of as many bytes."""

from functools import partial

from cuda.bindings import driver

from cache_manager.pools import create_host_pool, create_pool
from cache_manager.pools.driver import call, enter
from cache_manager.pools.trial import BLOCK_SIZE, SHAPE, copy_speeds, least_seconds

BLOCKS = 64
SIZE = BLOCKS * SHAPE.block_bytes(BLOCK_SIZE)


def plain_copy(target, source):
    call(driver.cuMemcpy, target, source, SIZE)
    call(driver.cuCtxSynchronize)  # A copy between cards' memories returns before it has ended.


def compare(other_device):
    speeds = copy_speeds("gpu:0", other_device, BLOCKS)  # first, since it links the cards
    pools = [create_pool(device, "plain", SHAPE, BLOCKS, BLOCK_SIZE) for device in ("gpu:0", other_device or "gpu:0")]
    host_pool = create_host_pool("gpu:0", "plain", SHAPE, BLOCKS, BLOCK_SIZE)
    card, other, host = pools[0].array.data_ptr(), pools[1].array.data_ptr(), host_pool.array.ctypes.data
    for (route, speed), ends in zip(speeds.items(), [(host, card), (card, host), (other, card)], strict=True):
        plain = SIZE / least_seconds(partial(plain_copy, *ends))
        print(f"{route}: {speed / 1e9:.1f} GB/s, {speed / plain:.0%} of cuMemcpy's {plain / 1e9:.1f} GB/s")


def main():
    enter(0)
    compare(None)
    if call(driver.cuDeviceGetCount) > 1:
        compare("gpu:1")


if __name__ == "__main__":
    main()
