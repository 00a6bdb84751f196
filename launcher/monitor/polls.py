"""Asks the controller and the front ends for their figures, and waits only for those that have been answering."""

import asyncio
from collections.abc import Callable

import anyio

from launcher.protocol.events import Poll
from launcher.protocol.mail import Address

DEADLINE_S = 1.0


class Polls:
    def __init__(self, send: Callable[[Address, object], None]) -> None:
        self._send = send
        self.responsive: set[Address] = set()
        self._number = self._finished = 0
        self._awaited: set[Address] = set()
        self._all_answered = asyncio.Event()
        self._turn = asyncio.Lock()

    def note_answer(self, sender: Address, number: int) -> None:
        if number:
            self.responsive.add(sender)
        if number == self._number:
            self.excuse(sender)

    def excuse(self, process: Address) -> None:
        self._awaited.discard(process)
        if not self._awaited:
            self._all_answered.set()

    async def refresh(self, find_processes: Callable[[], list[Address]]) -> None:
        """Returns after a poll that began later than this call. Callers that wait together share one."""
        earlier = self._number
        async with self._turn:
            if self._finished > earlier:
                return
            self._number += 1
            processes = find_processes()
            self.responsive.intersection_update(processes)
            self._awaited, self._all_answered = set(self.responsive), asyncio.Event()
            for process in processes:
                self._send(process, Poll(self._number))
            if self._awaited:
                with anyio.move_on_after(DEADLINE_S):
                    await self._all_answered.wait()
            self.responsive -= self._awaited
            self._finished = self._number
