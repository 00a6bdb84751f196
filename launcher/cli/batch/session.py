"""A run of `paddock run-batch`: keep the cluster full until each line has its result."""

import asyncio
import json
import signal
from collections.abc import Callable
from contextlib import suppress

from launcher.cli.batch.requests import InputLine
from launcher.cli.batch.results import BatchStopped, OutputFile
from launcher.cli.batch.sender import LOOK_TIMEOUT_S, Sender
from launcher.cli.endpoint import RequestFailed
from launcher.cli.progress import progress_bar

_FIRST_OPEN = 128
_MOST_OPEN = 4096  # A cluster holds no more jobs than this.
_MOST_OPEN_CHARACTERS = 64 << 20  # Lines with images are large.
_LOOK_S = 1.0


class Batch:
    def __init__(self, output: OutputFile, sender: Sender, concurrency: int | None) -> None:
        self._output, self._sender = output, sender
        self._limit, self._follows_cluster = concurrency or _FIRST_OPEN, concurrency is None
        self._open: set[asyncio.Task[None]] = set()
        self._open_characters = 0
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None

    async def run(self) -> None:
        """Raises `BatchStopped`, or `KeyboardInterrupt` after a signal. Either way, its open requests are cancelled."""
        output, loop = self._output, asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):  # so that none cuts a write short
            loop.add_signal_handler(number, self._fail, KeyboardInterrupt())
        follower = asyncio.create_task(self._follow_cluster())
        try:
            with progress_bar(output.total, output.done, output.failed) as advance:
                for line in output.unanswered():
                    await self._until(self._has_room)
                    self._open_characters += len(line.text)
                    self._open.add(task := asyncio.create_task(self._answer(line, advance)))
                    task.add_done_callback(self._on_end)
                await self._until(lambda: not self._open)
        finally:
            for task in (*self._open, follower):
                task.cancel()
            await asyncio.wait([*self._open, follower])

    def _has_room(self) -> bool:
        return len(self._open) < self._limit and self._open_characters < _MOST_OPEN_CHARACTERS

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self._failure or condition()):
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise self._failure

    async def _answer(self, line: InputLine, advance: Callable[[bool], None]) -> None:
        result = await self._sender.result_of(line)
        if self._failure:
            return  # It may be a write that failed, and then this line would be joined to that one's beginning.
        try:
            self._output.write(line, result)
        except BatchStopped as stop:
            self._fail(stop)
        self._open_characters -= len(line.text)
        advance(bool(result.error))

    def _on_end(self, task: asyncio.Task[None]) -> None:
        self._open.remove(task)
        self._fail(None if task.cancelled() else task.exception())

    def _fail(self, failure: BaseException | None) -> None:
        self._failure = self._failure or failure
        self._changed.set()

    async def _follow_cluster(self) -> None:
        """With twice as many open as the cluster has been seen to run, each place that frees has a request waiting."""
        while self._follows_cluster and self._limit < _MOST_OPEN:
            await asyncio.sleep(_LOOK_S)
            with suppress(RequestFailed, ValueError, LookupError, TypeError):  # The requests will show what is wrong.
                reply = await self._sender.endpoint.fetch("/v1/cluster", None, LOOK_TIMEOUT_S)
                running = int(json.loads(reply.body)["requests"]["running"])
                self._limit = min(max(self._limit, 2 * running), _MOST_OPEN)
                self._changed.set()
