"""A child's signs of life, in shared memory. The thread that does the work writes them, so they stop when it does."""

import mmap

from ipc.memory import Handle, Memfd, opened

_WORK, _WAITS, _WATCHED, _SUSPECT = range(4)


def create_pulse() -> Memfd:
    return Memfd("pulse", 4 * 8)


class Pulse:
    def __init__(self, handle: Handle) -> None:
        with opened(handle) as fd:
            self._words = memoryview(mmap.mmap(fd, 0)).cast("Q")

    def note_work(self) -> None:
        """A layer was computed, or an idle poll made."""
        self._words[_WORK] += 1

    def note_wait(self) -> None:
        """Alive, but waiting for another rank."""
        self._words[_WAITS] += 1

    def begin_watch(self) -> None:
        """Have the watchdog judge this process. Until then it counts as loading, which may take any time."""
        self._words[_WATCHED] = 1

    def end_watch(self) -> None:
        self._words[_WATCHED] = 0

    @property
    def work(self) -> int:
        return self._words[_WORK]

    @property
    def waits(self) -> int:
        return self._words[_WAITS]

    @property
    def watched(self) -> bool:
        return bool(self._words[_WATCHED])

    @property
    def suspect(self) -> int:
        """What is to blame if this process dies now, or 0. In a worker it is the lease of a suspect request that has
        the step to itself, and in the controller the job that it is working on.
        """
        return self._words[_SUSPECT]

    @suspect.setter
    def suspect(self, lease_or_job: int) -> None:
        self._words[_SUSPECT] = lease_or_job
