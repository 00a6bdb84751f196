"""Arrays and kernels on a real card, through the driver alone. It mirrors tests/emulation/card.py."""

from functools import cache

import numpy as np
from cuda.bindings import driver

from cache_manager.pools.driver import call, enter
from worker.ops.cuda.kernels import Kernels
from worker.ops.cuda.module import Modules


class RealCard:
    def __init__(self, index):
        enter(index)
        self.stream = call(driver.cuStreamCreate, 0)  # It waits for the plain copies below, and they for it.
        self.kernels = cache(lambda geometry: Kernels(geometry, Modules(index, int(self.stream)).load))
        self._arrays, self._owned = {}, []

    def put(self, array, address=None):
        """Into new memory, unless an address is given."""
        if address is None:
            address = int(call(driver.cuMemAlloc, array.nbytes))
            self._owned.append(address)
        self._arrays[address] = array = np.ascontiguousarray(array)
        call(driver.cuMemcpyHtoD, address, array.ctypes.data, array.nbytes)
        return address

    def get(self, address):
        array = np.empty_like(self._arrays[address])
        self.wait()
        call(driver.cuMemcpyDtoH, array.ctypes.data, address, array.nbytes)
        return array

    def wait(self):
        call(driver.cuStreamSynchronize, self.stream)

    def capture(self, run):
        """Gives a function that replays what `run` launched."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL  # as Paddle captures
        call(driver.cuStreamBeginCapture, self.stream, mode)
        run()
        graph = call(driver.cuGraphInstantiate, call(driver.cuStreamEndCapture, self.stream), 0)
        return lambda: call(driver.cuGraphLaunch, graph, self.stream)

    def free(self):
        while self._owned:
            call(driver.cuMemFree, self._owned.pop())
