"""The front end's side of the process in `trial.py`: it starts it, asks it, and notices its death or its hang."""

import asyncio
import json
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress

import psutil

from ipc.command import python_command, start_async
from launcher.frontend.prompt.grammar import trial
from launcher.frontend.prompt.grammar.build import Grammar

_MAX_ANSWER_BYTES = 4 << 20
_LOOK_S = 0.5
_MAX_IDLE_LOOKS = 6  # Looks are counted, not seconds, so a stall of the front end is not taken for a hang.


class HelperEnded(Exception):
    def __init__(self, how: str, status: int | None = None) -> None:
        super().__init__(how)
        self.status = status


class Helper:
    """The process starts with the first grammar, and starts again if it has ended. It takes one grammar at a time."""

    def __init__(self) -> None:
        self._process: Process | None = None

    async def find_fault(self, grammar: Grammar) -> list[str] | None:
        """The field at fault, and llguidance's complaint. Raises `HelperEnded`."""
        try:
            process = self._process or await self._start(grammar)
        except OSError as error:
            raise HelperEnded(f"could not start ({error.strerror})") from None
        assert process.stdin
        process.stdin.write(json.dumps([grammar.serialized, grammar.schemas]).encode() + b"\n")
        try:
            fault: list[str] | None = json.loads(await _answer(process))
        except BaseException:
            self.close()  # or a late answer would be taken for the next grammar's
            raise
        return fault

    def close(self) -> None:
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)  # `Process.kill` may reap it behind asyncio's back.
        self._process = None

    async def _start(self, grammar: Grammar) -> Process:
        tokenizer = await asyncio.to_thread(json.dumps, grammar.vocabulary.tokenizer_json)
        self._process = await start_async(
            python_command(trial.__name__),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Its threads' buffers would count against the limit.
            start_new_session=True,
            limit=_MAX_ANSWER_BYTES,
        )
        assert self._process.stdin
        self._process.stdin.write(tokenizer.encode() + b"\n")
        return self._process


async def _answer(process: Process) -> bytes:
    """The helper's next line. It limits its own CPU time, so the only hang to look for is one that uses none."""
    assert process.stdout
    reading = asyncio.create_task(process.stdout.readline())
    used_s, idle_looks = None, 0
    try:
        while not (await asyncio.wait([reading], timeout=_LOOK_S))[0]:
            earlier_s = used_s
            with suppress(psutil.Error):
                used_s = sum(psutil.Process(process.pid).cpu_times()[:2])
            idle_looks = idle_looks + 1 if used_s == earlier_s else 0
            if idle_looks == _MAX_IDLE_LOOKS:
                raise HelperEnded("hung")
    finally:
        reading.cancel()
    if not reading.result().endswith(b"\n"):
        status = await process.wait()
        raise HelperEnded(f"ended with status {status}", status)
    return reading.result()
