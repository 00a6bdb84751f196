"""A strict double of a CUDA stream, for kernels that run at once on the CPU."""

import ctypes

import numpy as np


class EmulatedStream:
    """A card may make a copy at any time until the host has waited for it. So this fails if the source of one changes
    before that, and its target on the host holds rubbish until then."""

    def __init__(self):
        self.pinned, self.waits, self.fetched_bytes = [], 0, 0
        self._copies, self._done = [], 0

    def pin(self, size):
        self.pinned.append(np.empty(size, np.uint8))
        return self.pinned[-1]

    def to_card(self, target, source):
        self._require_pinned(source)
        ctypes.memmove(target, source.ctypes.data, len(source))
        sent = source.tobytes()

        def end():
            assert source.tobytes() == sent, "pinned memory was reused while the card could still read it"

        self._copies.append(end)

    def to_host(self, target, source):
        self._require_pinned(target)
        target[:], values = 0x7F, np.frombuffer(ctypes.string_at(source, len(target)), np.uint8)
        self.fetched_bytes += len(target)
        self._copies.append(lambda: np.copyto(target, values))

    def mark(self):
        place = self._done + len(self._copies)

        def wait():
            self.waits += 1
            while self._done < place:
                self._copies.pop(0)()
                self._done += 1

        return wait

    def _require_pinned(self, memory):
        assert len(memory) and any(np.shares_memory(memory, each) for each in self.pinned)
