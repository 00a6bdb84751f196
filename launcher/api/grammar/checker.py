"""Refuses a grammar that a worker could not follow, without holding up any other request."""

import asyncio
import json
import re
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict
from contextlib import suppress

import anyio

from ipc.command import python_command
from launcher.api.errors import ApiError, invalid, printable
from launcher.api.grammar import trial
from launcher.api.grammar.build import Grammar

_MAX_REMEMBERED = 256
_MAX_WAITING = 1024
_DEADLINE_S = 60.0
_MAX_ANSWER_BYTES = 4 << 20
# What llguidance adds to a complaint: its place in the grammar, and an excerpt.
_NOISE = re.compile(r"^at \d+\(\d+\): (failed to \w+ JSON schema: )?|\n +\d+ \| .*|\n *\^+$|<non-verbose/>", re.M)
_PLAINER = {"NoExtensionBias": "no JSON value satisfies it"}


class GrammarChecker:
    """Its process starts with the first grammar, and ends when its input closes."""

    def __init__(self) -> None:
        self._accepted: OrderedDict[str, None] = OrderedDict()
        self._process: Process | None = None
        self._turn = asyncio.Lock()
        self._waiting = 0

    async def check(self, grammar: Grammar) -> None:
        if grammar.serialized not in self._accepted:
            await self._check_in_turn(grammar)
        self._accepted[grammar.serialized] = None
        self._accepted.move_to_end(grammar.serialized)
        if len(self._accepted) > _MAX_REMEMBERED:
            self._accepted.popitem(last=False)

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
        self._process = None

    async def _check_in_turn(self, grammar: Grammar) -> None:
        self._waiting += 1
        try:
            if self._waiting <= _MAX_WAITING:
                with anyio.move_on_after(_DEADLINE_S):
                    async with self._turn:
                        if grammar.serialized not in self._accepted:
                            await self._try(grammar)
                        return
            raise ApiError(429, "Too many new schemas are waiting to be checked; try again soon.", code="queue_full")
        finally:
            self._waiting -= 1

    async def _try(self, grammar: Grammar) -> None:
        if self._process is None or self._process.returncode is not None:
            command = python_command(trial.__name__)
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True, limit=_MAX_ANSWER_BYTES
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(json.dumps([grammar.serialized, grammar.schemas]).encode() + b"\n")
            answer = await process.stdout.readline()
        except asyncio.CancelledError:
            self.close()  # or its answer would be taken for the next grammar's
            raise
        if not answer:
            raise _explain_death(grammar, await process.wait())
        if fault := json.loads(answer):
            field, complaint = fault
            lines = [printable(line.strip(), 160) for line in _NOISE.sub("", complaint).strip().splitlines()]
            problem = " ".join(lines[:6]).rstrip(".")
            raise invalid(field, _PLAINER.get(problem, problem), "invalid_schema")


def _explain_death(grammar: Grammar, status: int) -> ApiError:
    problem = {
        signal.SIGPROF.value: f"it takes over {trial.MAX_CPU_S:g} s to compile",
        signal.SIGSEGV.value: "it is nested too deeply, counting through each $ref",
        signal.SIGABRT.value: "it takes too much memory to compile",
    }.get(-status)
    if problem is None:
        return ApiError(503, f"The process that checks schemas ended with status {status}; try again.")
    field = grammar.schemas[-1][0].partition("[")[0]
    return invalid(field, f"the schema is too complex: {problem}", "schema_too_large")
