"""Refuses a grammar that a worker could not follow, without holding up any other request."""

import asyncio
import logging
import re
import signal
from collections import OrderedDict

from launcher.frontend.deadlines import move_on_after
from launcher.frontend.errors import ApiError, invalid, printable
from launcher.frontend.prompt.grammar.build import Grammar
from launcher.frontend.prompt.grammar.helper import Helper, HelperEnded
from launcher.frontend.prompt.grammar.trial import MAX_CPU_S

log = logging.getLogger(__name__)

_MAX_REMEMBERED = 256
_MAX_WAITING = 1024
_DEADLINE_S = 60.0
# What llguidance adds to a complaint: its place in the grammar, and an excerpt.
_NOISE = re.compile(r"^at \d+\(\d+\): (failed to \w+ JSON schema: )?|\n +\d+ \| .*|\n *\^+$|<non-verbose/>", re.M)
_PLAINER = {"NoExtensionBias": "no JSON value satisfies it"}
_UNENFORCEABLE = re.compile("Unimplemented keys|Unknown format|oneOf con|look-around|WordUnicode|backref|maxProperties")
_TOO_COSTLY = re.compile("too many (expressions|states)|Current row has|Too many items|fuel")
_TOO_COMPLEX: dict[int | None, str] = {  # by the helper's exit status
    -signal.SIGPROF: f"it takes over {MAX_CPU_S:g} s to compile",
    -signal.SIGSEGV: "it is nested too deeply, counting through each $ref",
    -signal.SIGABRT: "it takes too much memory to compile",
}


class GrammarChecker:
    def __init__(self) -> None:
        self._accepted: OrderedDict[str, None] = OrderedDict()
        self._helper = Helper()
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._trial: asyncio.Task[ApiError | None] | None = None
        self._closed = False

    async def check(self, grammar: Grammar) -> None:
        if grammar.serialized in self._accepted:
            self._accepted.move_to_end(grammar.serialized)
            return
        await self._take_turn()
        # A trial goes on if its client leaves. To stop it would kill the helper, and the next client would wait for a
        # new one.
        self._trial = asyncio.create_task(self._try(grammar))
        self._trial.add_done_callback(lambda _: self._turn.release())
        if refusal := await asyncio.shield(self._trial):
            raise refusal

    def close(self) -> None:
        self._closed = True
        self._helper.close()

    async def _take_turn(self) -> None:
        self._waiting += 1
        try:
            if self._waiting <= _MAX_WAITING:
                with move_on_after(_DEADLINE_S):
                    await self._turn.acquire()
                    return
            raise ApiError(429, "Too many new schemas are waiting to be checked; try again soon.", code="queue_full")
        finally:
            self._waiting -= 1

    async def _try(self, grammar: Grammar, *, again: bool = False) -> ApiError | None:
        """A helper's end may have nothing to do with the grammar, so a new one gets a second try."""
        if self._closed:
            return ApiError(503, "The server is stopping.")
        if grammar.serialized in self._accepted:
            return None
        try:
            fault = await self._helper.find_fault(grammar)
        except HelperEnded as end:
            if not self._closed:
                log.warning("the process that checks schemas %s", end)
            if again or end.status == -signal.SIGPROF:
                return _explain_end(grammar, end)
            return await self._try(grammar, again=True)
        if fault:
            return _explain_fault(grammar, *fault)
        self._accepted[grammar.serialized] = None
        if len(self._accepted) > _MAX_REMEMBERED:
            self._accepted.popitem(last=False)
        return None


def _explain_fault(grammar: Grammar, field: str, complaint: str) -> ApiError:
    lines = [printable(line.strip(), 160) for line in _NOISE.sub("", complaint).strip().splitlines()]
    problem = " ".join(lines[:6]).rstrip(".")
    may_be_lenient = all(schema.is_json for schema in grammar.schemas if schema.field == field)
    if may_be_lenient and _UNENFORCEABLE.search(problem):
        problem = problem.partition(". Enable")[0] + ". It cannot be enforced: remove it, or set 'strict' to false"
    elif _TOO_COSTLY.search(problem):
        advice = "simplify its patterns, above all a repetition within another, or its alternatives"
        return invalid(field, f"the schema is too complex to follow: {advice}", "schema_too_large")
    return invalid(field, _PLAINER.get(problem, problem), "invalid_schema")


def _explain_end(grammar: Grammar, end: HelperEnded) -> ApiError:
    if end.status not in _TOO_COMPLEX:
        return ApiError(503, f"The process that checks schemas {end}; try again.")
    field = grammar.schemas[-1][0].partition("[")[0]
    return invalid(field, f"the schema is too complex: {_TOO_COMPLEX[end.status]}", "schema_too_large")
