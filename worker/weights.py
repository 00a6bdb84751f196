"""One copy of a rank's weights for each host, in a memfd that the launcher holds and the first worker seals."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ipc.fingerprint import fingerprint
from ipc.mapping import map_fd, with_huge_pages
from ipc.memory import Handle, opened
from ipc.messages import WorkerSettings

# From linux/fcntl.h, since conda's Pythons lack these names.
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_SEALS = 0x2 | 0x4 | 0x8  # against shrinking, growing and writing


class SharedWeights:
    def __init__(self, handle: Handle, settings: WorkerSettings) -> None:
        self._handle, self._settings = handle, settings
        self._mapped = False

    def map(self, size: int, fill: Callable[[NDArray[np.uint8]], None]) -> NDArray[np.uint8]:
        with opened(self._handle) as fd:
            fcntl.flock(fd, fcntl.LOCK_EX)  # The start-up timeout is this wait's deadline.
            if not fcntl.fcntl(fd, _F_GET_SEALS):
                self.check_source()
                os.ftruncate(fd, 0)  # A worker may have died half-way through.
                os.ftruncate(fd, size)
                fill(with_huge_pages(map_fd(fd)))
                self.check_source()
                fcntl.fcntl(fd, _F_ADD_SEALS, _SEALS)  # fails if `fill` kept a view of the writable array
            fcntl.flock(fd, fcntl.LOCK_UN)  # The mapping would keep the lock.
            self._mapped = True
            return map_fd(fd, writable=False)

    def check_source(self) -> None:
        """Old KV must never meet new weights: unless they come from the sealed copy, the files must be unchanged."""
        folder = Path(self._settings.model_path)
        if not self._mapped and fingerprint(folder) != self._settings.fingerprint:
            raise RuntimeError(f"the weights in {folder} changed after the cluster started; stop it and start it again")
