"""A CUDA stream, as transfers.py asks for one."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from cache_manager.pools.driver import call
from worker.ops.cuda.transfers import Bytes


class CudaStream:
    def __init__(self, handle: int) -> None:
        """The stream's card must be this thread's."""
        self._stream = driver.CUstream(handle)
        self._idle_events: list[Any] = []

    def pin(self, size: int) -> Bytes:
        address = int(call(driver.cuMemAllocHost, size))
        return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)

    def to_card(self, target: int, source: Bytes) -> None:
        call(driver.cuMemcpyHtoDAsync, target, source.ctypes.data, len(source), self._stream)

    def to_host(self, target: Bytes, source: int) -> None:
        call(driver.cuMemcpyDtoHAsync, target.ctypes.data, source, len(target), self._stream)

    def mark(self) -> Callable[[], None]:
        flags = int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        event = self._idle_events.pop() if self._idle_events else call(driver.cuEventCreate, flags)
        call(driver.cuEventRecord, event, self._stream)

        def wait() -> None:
            call(driver.cuEventSynchronize, event)
            self._idle_events.append(event)

        return wait
