"""A step's copies to and from a card. They take their turn on the kernels' stream, and the host waits for none.

Such a copy needs pinned memory, which the card reads or writes some time later. So each step has pinned memory of its
own, which is used again only after the step has ended.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

CHUNK_BYTES = 4 << 20  # Pinning is slow and may wait for the card, so it is done in few, large pieces.
_ALIGNMENT = 64

Bytes = NDArray[np.uint8]


class CopyStream(Protocol):
    def pin(self, size: int) -> Bytes:
        """Memory that lasts as long as the process."""

    def to_card(self, target: int, source: Bytes) -> None: ...

    def to_host(self, target: Bytes, source: int) -> None: ...

    def mark(self) -> Callable[[], None]:
        """The result, which is called once, waits for all that the stream has been given so far, and for no more."""


class Transfers:
    def __init__(self, stream: CopyStream) -> None:
        self._stream = stream
        self._free = [stream.pin(CHUNK_BYTES) for _ in range(2)]  # for a step that runs, and for the next
        self._taken: list[Bytes] = []
        self._room: Bytes = np.empty(0, np.uint8)  # what is left of the last that was taken

    def send(self, target: int, array: NDArray[Any]) -> None:
        """The caller may change the array at once."""
        if array.size:
            pinned = self._take(array.nbytes)
            pinned.view(array.dtype).reshape(array.shape)[...] = array
            self._stream.to_card(target, pinned)

    def fetch(self, source: int, size: int) -> Bytes:
        """The result holds the bytes from the end of its step's wait until the next copy is asked for."""
        pinned = self._take(size)
        if size:
            self._stream.to_host(pinned, source)
        return pinned

    def end_step(self) -> Callable[[], None]:
        """The result waits for the step's copies and kernels, and for no later ones."""
        reach_mark, taken = self._stream.mark(), self._taken
        self._taken, self._room = [], self._room[:0]

        def wait() -> None:
            reach_mark()
            self._free += taken

        return wait

    def finish(self) -> None:
        self.end_step()()

    def _take(self, size: int) -> Bytes:
        if size > len(self._room):
            self._free.sort(key=len)
            fitting = next((index for index, chunk in enumerate(self._free) if len(chunk) >= size), None)
            # Sizes are powers of two, so that ever larger arrays leave few chunks behind.
            rounded = max(CHUNK_BYTES, 1 << (size - 1).bit_length())
            self._room = self._stream.pin(rounded) if fitting is None else self._free.pop(fitting)
            self._taken.append(self._room)
        own, self._room = self._room[:size], self._room[size + -size % _ALIGNMENT :]
        return own
