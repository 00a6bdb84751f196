"""The CUDA driver API, with its statuses checked. All memory lives in the cards' primary contexts, as Paddle's does."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from cache_manager.pools.interface import DeviceError


class DriverError(DeviceError):
    def __init__(self, function: str, status: str) -> None:
        super().__init__(f"{function} failed with {status}")
        self.status = status


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Give what follows the status: nothing, one value, or a list of them."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(function.__name__, status.name)
    return results[0] if len(results) == 1 else results or None


@functools.cache
def context(index: int) -> Any:
    """It is never released: the process's end does that."""
    call(driver.cuInit, 0)
    return call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index))


def enter(index: int) -> None:
    """Make a card this thread's from now on."""
    call(driver.cuCtxSetCurrent, context(index))


@contextmanager
def visiting(index: int) -> Iterator[None]:
    call(driver.cuCtxPushCurrent, context(index))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
